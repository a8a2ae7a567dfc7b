"""The CPU device: instruction sets, the thread pool, weight storage and the kernels.

Higher packages call it through `nq.cpu.backend`, and validate every argument beforehand.
"""
