"""Defining GPU kernels from staged functions, and compiling them to PTX and cached cubins.

Every kernel is a `@cuda.jit` entry point that passes one tuple of int64 arguments to staged code.
A parallel kernel runs independent items, and a block kernel's threads cooperate.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numba import cuda, types

from nq.cuda.intrinsics import SIMULATED, staged
from nq.cuda.thread_block import ThreadBlock
from nq.kernels.cache import build_once, get_cache_path, read_entry, write_entry
from nq.kernels.lanes import I64, Value, loop, when

Capability = tuple[int, int]
KernelBody = Callable[..., None]

_capability: ContextVar[Capability] = ContextVar("capability")


@dataclass(frozen=True, eq=False)
class Kernel:
    """An entry point and its launch configuration."""

    function: Any
    name: str  # part of the cache key
    argument_count: int
    thread_count: int  # threads per block
    is_block_kernel: bool  # if so, it uses programmatic dependent launch from sm_90
    shared_bytes: int = 0  # dynamic
    max_registers: int | None = None  # per thread; by default, the assembler chooses
    parameters: tuple[Any, ...] = ()  # arguments of the kernel's factory

    def compile_ptx(self, capability: Capability) -> str:
        """Compile for the compute `capability`. This needs no driver."""
        signature = (types.UniTuple(types.int64, self.argument_count),)
        token = _capability.set(capability)
        try:
            ptx = cuda.compile_ptx(self.function, signature, cc=capability)[0]
        finally:
            _capability.reset(token)
        if self.max_registers:
            ptx = re.sub(r"\.entry [^)]*\)", rf"\g<0> .maxnreg {self.max_registers}", ptx)
        return ptx.replace(".target sm_90", ".target sm_90a") if "wgmma." in ptx else ptx

    def get_cache_path(self, *key: Any) -> Path:
        """Return the path of a cache entry that depends on this kernel's code and on `key`."""
        from cuda.bindings import nvjitlink

        key = *self.parameters, *key, version("numba-cuda"), nvjitlink.version()
        return get_cache_path(f"cuda_{self.name}", key, "cuda")

    def assemble_cubin(self, capability: Capability) -> tuple[bytes, bytes]:
        """Return the symbol and the cubin. A driver cannot read PTX from a newer toolkit."""
        from cuda.bindings import nvjitlink

        if (entry := read_entry(path := self.get_cache_path(capability))) is None:
            ptx = self.compile_ptx(capability).encode()
            architecture = re.findall(rb"\.target (\w+)", ptx)[0].decode()
            linker = nvjitlink.create(1, [f"-arch={architecture}"])
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), path.name)
            nvjitlink.complete(linker)
            cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
            nvjitlink.get_linked_cubin(linker, cubin)
            nvjitlink.destroy(linker)
            entry = re.findall(rb"\.entry (\w+)", ptx)[0] + b" " + cubin
            write_entry(path, entry)
        symbol, _, code = entry.partition(b" ")
        return symbol, code


def cache_kernel(build_kernel: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Memoize a kernel factory, and record its compile-time parameters for the disk cache."""

    @build_once
    @wraps(build_kernel)
    def get_kernel(*parameters: Any) -> Kernel:
        return replace(build_kernel(*parameters), parameters=parameters)

    return get_kernel


def _define_entry_point(name: str, emit_body: KernelBody) -> Any:
    run_body = staged(emit_body)

    def run_kernel(arguments: tuple[int, ...]) -> None:
        run_body(*arguments)

    run_kernel.__qualname__ = name
    return cuda.jit(run_kernel)


def define_parallel_kernel(emit: KernelBody, thread_count: int = 128) -> Kernel:
    """Return a kernel for `Queue.parallel_for`, whose threads each run `emit(item, *arguments)`.

    Consecutive items share a warp, but must not communicate.
    """

    def emit_body(item_count: Value, *arguments: Value) -> None:
        if SIMULATED:  # in descending order, to expose an item that relies on an earlier one
            for index in loop(item_count):
                emit(item_count - 1 - index, *arguments)
        else:
            block = ThreadBlock(thread_count, _capability.get())
            item = block.index * thread_count + block.thread.to(I64)
            with when(item < item_count):
                emit(item, *arguments)

    name, argument_count = emit.__name__, len(inspect.signature(emit).parameters)
    return Kernel(_define_entry_point(name, emit_body), name, argument_count, thread_count, False)


def define_block_kernel(
    thread_count: int, shared_bytes: int = 0, max_registers: int | None = None
) -> Callable[[KernelBody], Kernel]:
    """Return a decorator that makes a kernel of `emit(block: ThreadBlock, *arguments)`.

    `emit` must call `block.wait_for_previous_kernel`.
    """

    def define_kernel(emit: KernelBody) -> Kernel:
        def emit_body(*arguments: Value) -> None:
            if SIMULATED:
                from nq.cuda.simulated_block import SimulatedThreadBlock

                emit(SimulatedThreadBlock(thread_count), *arguments)
            else:
                emit(ThreadBlock(thread_count, _capability.get()), *arguments)

        name, argument_count = emit.__name__, len(inspect.signature(emit).parameters) - 1
        entry = _define_entry_point(name, emit_body)
        return Kernel(entry, name, argument_count, thread_count, True, shared_bytes, max_registers)

    return define_kernel
