"""The `Format` descriptions of ggml's quantized types, and `FORMATS`, which maps names to them.

Byte offsets and bit orders are those of the structs in ggml-common.h.
"""

from __future__ import annotations

from itertools import product
from types import MappingProxyType

from nq.blocks.codes import Grid, Table, Trits
from nq.blocks.fields import (
    Bits,
    Field,
    Half,
    Integer,
    Minifloat,
    PowerOfTwo,
    Single,
    as_twos_complement,
    concatenate_bits,
    concatenate_values,
    view,
    view_planes,
)
from nq.blocks.format import Format, Search


def view_half(byte: int) -> Half:
    return Half(view(byte, 16))


def view_nibbles(byte: int, count: int = 32, plane_size: int = 16) -> Bits:
    return view_planes(byte, 4, plane_size=plane_size, count=count)


def view_k_planes(byte: int, width: int) -> Bits:
    return view_planes(byte, width, plane_size=32, count=256)


def view_signed_bytes(byte: int, count: int) -> Integer:
    return as_twos_complement(view(byte, 8, count=count))


def as_odd_multiples(bits: Bits, unit: float) -> Integer:
    """Return the field whose value is `(2 * code + 1) * unit`."""
    return Integer(bits, zero=-0.5, step=2 * unit)


def view_k_scales(byte: int, bit: int, step: int) -> Integer:
    """Return eight 6-bit sub-scales or sub-offsets of Q4_K and Q5_K.

    The first four are the low bits of four bytes from `byte`. The last four have their low nibbles
    at `bit` of bytes 12 to 15, and their high bits in the top of the first four's bytes.
    """
    split = concatenate_bits(view(12, 4, (4, 8), bit=bit), view(byte, 2, (4, 8), bit=6))
    return Integer(concatenate_values(view(byte, 6, (4, 8)), split), step=step)


def make_symmetric_starts(*levels: float) -> tuple[tuple[float], ...]:
    """Return `Search.starts` that map a group's largest magnitude to each of `levels`."""
    return tuple((level,) for level in levels)


def make_affine_starts(
    max_level: int, low_levels: tuple[float, ...], high_deltas: tuple[float, ...]
) -> tuple[tuple[float, ...], ...]:
    """Return `Search.starts` that pair each of `low_levels` with each `max_level + high_delta`."""
    return tuple(product(low_levels, (max_level + delta for delta in high_deltas)))


SUBSCALE_DELTAS = ((0,), (-1,), (1,))
AFFINE_DELTAS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
IQ1_VALUES, IQ2_VALUES = (-8, 0, 8), (8, 25, 43)
# Some of ggml's dot products negate codes, which overflows for -128.
BYTE_SEARCH = Search(make_symmetric_starts(127, 126, 125, 124), limits=(-127, 127))
TERNARY_SEARCH = Search(
    make_symmetric_starts(1, 2.5, 1.7, 3.5), unweighted_start_count=2, limits=(-1, 1)
)
NONLINEAR_STARTS = make_symmetric_starts(-127, 113, -116, -138, 104, 122, -121, -133, -108)
IQ2_SEARCH = Search(make_symmetric_starts(43, 36, 52, 62), subscale_deltas=SUBSCALE_DELTAS)
IQ1_SEARCH = Search(make_symmetric_starts(14, 10, 19), subscale_deltas=((0,),))

CATALOG = (
    Format(
        "q4_0",
        2,
        scale=view_half(0),
        codes=Integer(view_nibbles(2), zero=8),
        search=Search(
            make_symmetric_starts(-8, -7.5, -8.5, -7, -7.75, -8.25, -7.25, -8.75, -9, 6.8, 7.4),
            unweighted_start_count=3,
        ),
    ),
    Format(
        "q4_1",
        3,
        scale=view_half(0),
        offset=view_half(2),
        codes=Integer(view_nibbles(4)),
        search=Search(
            make_affine_starts(15, (0, -0.45, 0.4, -0.9), (0, 0.45, -0.4, 0.9)),
            unweighted_start_count=2,
        ),
    ),
    Format(
        "q5_0",
        6,
        scale=view_half(0),
        codes=Integer(concatenate_bits(view_nibbles(6), view(2, 1, count=32)), zero=16),
        search=Search(
            make_symmetric_starts(
                -16, -15.4, -14.8, -16.4, -15.7, -15.1, -14.4, -16.8, -14, 14.7, 15.3
            ),
            unweighted_start_count=3,
        ),
    ),
    Format(
        "q5_1",
        7,
        scale=view_half(0),
        offset=view_half(2),
        codes=Integer(concatenate_bits(view_nibbles(8), view(4, 1, count=32))),
        search=Search(
            make_affine_starts(31, (0, -0.45, 0.4, 0.9), (0, 0.45, -0.4, -0.9)),
            unweighted_start_count=2,
        ),
    ),
    Format("q8_0", 8, scale=view_half(0), codes=view_signed_bytes(2, 32), search=BYTE_SEARCH),
    Format(
        "q8_1",
        9,
        scale=view_half(0),
        sums=view_half(2),
        codes=view_signed_bytes(4, 32),
        search=BYTE_SEARCH,
    ),
    Format(
        "q2_k",
        10,
        scale=view_half(80),
        offset=view_half(82),
        subscales=Integer(view(0, 4, (16, 8))),
        suboffsets=Integer(view(0, 4, (16, 8), bit=4), step=-1),
        codes=Integer(view_k_planes(16, 2)),
        search=Search(
            make_affine_starts(3, (0, -0.5, 0.3), (0, 0.5, -0.3)), subscale_deltas=AFFINE_DELTAS
        ),
    ),
    Format(
        "q3_k",
        11,
        scale=view_half(108),
        subscales=Integer(
            concatenate_bits(
                view_nibbles(96, 16, plane_size=8), view_planes(104, 2, plane_size=4, count=16)
            ),
            zero=32,
        ),
        codes=Integer(concatenate_bits(view_k_planes(32, 2), view_k_planes(0, 1)), zero=4),
        # Candidates outside the levels clip the largest weight, for more important columns.
        search=Search(
            make_symmetric_starts(-4, -4.55, -3.2, -5.15, -3.65, 4.8, -4.25, 2.85, -8, -5.9),
            subscale_deltas=SUBSCALE_DELTAS,
        ),
    ),
    # The last candidate of Q4_K and Q5_K has a level at the range's midpoint, for ternary weights.
    Format(
        "q4_k",
        12,
        scale=view_half(0),
        offset=view_half(2),
        subscales=view_k_scales(4, bit=0, step=1),
        suboffsets=view_k_scales(8, bit=4, step=-1),
        codes=Integer(view_k_planes(16, 4)),
        search=Search(
            (*make_affine_starts(15, (0, -0.5, 0.4), (0, 0.5, -0.4)), (0, 14)),
            subscale_deltas=AFFINE_DELTAS,
        ),
    ),
    Format(
        "q5_k",
        13,
        scale=view_half(0),
        offset=view_half(2),
        subscales=view_k_scales(4, bit=0, step=1),
        suboffsets=view_k_scales(8, bit=4, step=-1),
        codes=Integer(concatenate_bits(view_k_planes(48, 4), view_k_planes(16, 1))),
        search=Search(
            (*make_affine_starts(31, (0, -0.5, 0.5), (0, 0.5, -0.5)), (0, 30)),
            subscale_deltas=AFFINE_DELTAS,
        ),
    ),
    Format(
        "q6_k",
        14,
        scale=view_half(208),
        subscales=view_signed_bytes(192, 16),
        codes=Integer(
            concatenate_bits(view_nibbles(0, 256, plane_size=64), view_k_planes(128, 2)), zero=32
        ),
        search=Search(
            make_symmetric_starts(-32, -30, -31, 24.9, -29, -38.4, -28, -22, -27, -32.4, -26, -24),
            subscale_deltas=SUBSCALE_DELTAS,
        ),
    ),
    Format(
        "q8_k",
        15,
        scale=Single(view(0, 32)),
        codes=view_signed_bytes(4, 256),
        sums=as_twos_complement(view(260, 16, count=16)),
        search=BYTE_SEARCH,
    ),
    Format(
        "iq4_nl",
        20,
        scale=view_half(0),
        codes=Table(view_nibbles(2), NONLINEAR_LEVELS),
        search=Search(NONLINEAR_STARTS),
    ),
    Format(
        "iq4_xs",
        23,
        scale=view_half(0),
        subscales=Integer(concatenate_bits(view(4, 4, count=8), view(2, 2, count=8)), zero=32),
        codes=Table(view_nibbles(8, 256), NONLINEAR_LEVELS),
        search=Search(NONLINEAR_STARTS, subscale_deltas=SUBSCALE_DELTAS),
    ),
    # An initial candidate at a grid's minimum value fits constant groups, as few entries do.
    Format(
        "iq3_s",
        21,
        scale=view_half(0),
        subscales=as_odd_multiples(view(106, 4, count=8), unit=1),
        codes=Grid(
            concatenate_bits(view(2, 8, count=64), view(66, 1, count=64)),
            "IQ3_S",
            (1, 3, 5, 7, 9, 11, 13, 15),
            signs=Field(view(74, 8, count=32)),
        ),
        search=Search(
            make_symmetric_starts(15, 13.5, 16.5, 12, 1), subscale_deltas=SUBSCALE_DELTAS
        ),
    ),
    Format(
        "iq3_xxs",
        18,
        scale=view_half(0),
        subscales=as_odd_multiples(view(66, 4, (8, 32), bit=28), unit=1 / 4),
        codes=Grid(
            view(2, 8, count=64),
            "IQ3_XXS",
            (4, 12, 20, 28, 36, 44, 52, 62),
            signs=Field(view(66, 7, (8, 32), (4, 7))),
        ),
        search=Search(make_symmetric_starts(62, 54, 70, 47), subscale_deltas=SUBSCALE_DELTAS),
    ),
    Format(
        "iq2_s",
        22,
        scale=view_half(0),
        subscales=as_odd_multiples(view(74, 4, count=16), unit=1 / 8),
        codes=Grid(
            concatenate_bits(view(2, 8, count=32), view(66, 2, count=32)),
            "IQ2_S",
            IQ2_VALUES,
            signs=Field(view(34, 8, count=32)),
        ),
        search=IQ2_SEARCH,
    ),
    Format(
        "iq2_xs",
        17,
        scale=view_half(0),
        subscales=as_odd_multiples(view(66, 4, count=16), unit=1 / 8),
        codes=Grid(
            view(2, 9, (32, 16)), "IQ2_XS", IQ2_VALUES, signs=Field(view(2, 7, (32, 16), bit=9))
        ),
        search=IQ2_SEARCH,
    ),
    Format(
        "iq2_xxs",
        16,
        scale=view_half(0),
        subscales=as_odd_multiples(view(6, 4, (8, 64), bit=28), unit=1 / 8),
        codes=Grid(
            view(2, 8, (8, 64), (4, 8)),
            "IQ2_XXS",
            IQ2_VALUES,
            signs=Field(view(6, 7, (8, 64), (4, 7))),
        ),
        search=Search((*IQ2_SEARCH.starts, (8,)), subscale_deltas=SUBSCALE_DELTAS),
    ),
    # IQ1's levels are 8 times ggml's, which makes them integers, and its scales are ggml's / 8.
    Format(
        "iq1_m",
        29,
        scale=Half(view(48, 4, (4, 16), bit=12).reshape(1, 16)),
        subscales=as_odd_multiples(view(48, 3, (4, 16), (4, 3)), unit=1 / 8),
        codes=Grid(
            concatenate_bits(view(0, 8, count=32), view(32, 3, (32, 4))),
            "IQ1_S",
            IQ1_VALUES,
            shifts=Field(view(32, 1, (32, 4), bit=3)),
        ),
        search=IQ1_SEARCH,
    ),
    Format(
        "iq1_s",
        19,
        scale=view_half(0),
        subscales=as_odd_multiples(view(34, 3, (8, 16), bit=12), unit=1 / 8),
        codes=Grid(
            concatenate_bits(view(2, 8, count=32), view(34, 3, (8, 16), (4, 3))),
            "IQ1_S",
            IQ1_VALUES,
            shifts=Field(view(34, 1, (8, 16), bit=15)),
        ),
        search=IQ1_SEARCH,
    ),
    Format(
        "tq1_0",
        34,
        scale=view_half(52),
        codes=Trits(view(0, 8, count=52), ((32, 5), (16, 5), (4, 4))),
        search=TERNARY_SEARCH,
    ),
    Format(
        "tq2_0",
        35,
        scale=view_half(64),
        codes=Integer(view_k_planes(0, 2), zero=1),
        search=TERNARY_SEARCH,
    ),
    Format(
        "mxfp4",
        39,
        scale=PowerOfTwo(view(0, 8)),
        codes=Table(view_nibbles(1), FP4_LEVELS),
        # Rounded to a power of two, these map the absmax into [8, 16), [4, 8) and [16, 32).
        search=Search(make_symmetric_starts(32 / 3, 16 / 3, 64 / 3), unweighted_start_count=2),
    ),
    Format(
        "nvfp4",
        40,
        scale=Minifloat(view(0, 8, count=4)),
        codes=Table(view_nibbles(4, 64, plane_size=8), FP4_LEVELS),
        search=Search(make_symmetric_starts(12, 8, 13.3, 10.9, 8.8, 7.3), unweighted_start_count=4),
    ),
    Format(
        "q1_0",
        41,
        scale=view_half(0),
        codes=Table(view(2, 1, count=128), (-1, 1)),
        search=Search(make_symmetric_starts(1)),
    ),
    Format(
        "q2_0",
        42,
        scale=view_half(0),
        codes=Integer(view(2, 2, count=64), zero=1),
        search=Search(make_symmetric_starts(1, 2.4, 2, 3, -1.8), unweighted_start_count=2),
    ),
)

FORMATS = MappingProxyType({format.name: format for format in CATALOG})
