"""Selection of the instruction set (ISA) for which CPU kernels are compiled."""

from __future__ import annotations

from functools import cache

from nq.cpu.arm import Neon
from nq.cpu.generic import Cpu
from nq.cpu.x86 import Avx2, Avx512Vbmi, Avx512Vnni, AvxVnni
from nq.kernels.cache import get_host_processor

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
# Each instruction set and the LLVM features that it requires, in order of preference.
_REQUIRED_FEATURES: tuple[tuple[type[Cpu], set[str]], ...] = (
    (Avx512Vbmi, _AVX512 | {"avx512vbmi"}),
    (Avx512Vnni, _AVX512),
    (AvxVnni, _AVX2 | {"avxvnni"}),
    (Avx2, _AVX2),
    (Neon, {"dotprod"}),
    (Cpu, set()),
)


@cache
def get_host_isa() -> Cpu:
    """Return the fastest instruction set that the features of Numba's target support."""
    _, name, flags = get_host_processor()
    features = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if name.startswith("apple-m"):  # LLVM identifies these by name, and may list no features
        features.add("dotprod")
    isa = next(isa for isa, required in _REQUIRED_FEATURES if required <= features)()
    isa.has_bfloat16_dot = isinstance(isa, Avx512Vnni) and "avx512bf16" in features
    return isa
