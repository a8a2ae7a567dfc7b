"""Declarative descriptions of the quantized formats, independent of Numba and of any device."""
