"""The mixing step of the non-cryptographic checksum that detects writes to an array."""

from __future__ import annotations

from nq.kernels.lanes import Operand, Value

MULTIPLIER = 0x2C1B3C6D  # odd, so that multiplying by it is invertible


def mix_word(state: Value, word: Operand) -> Value:
    """Return the next int32 state per lane. It is a bijection of each argument, given the other."""
    product = (state ^ word) * MULTIPLIER
    return product ^ (product >> 15)
