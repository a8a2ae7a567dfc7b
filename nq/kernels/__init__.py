"""Kernel code that the CPU and CUDA backends share: lane operations, codecs and the disk cache."""
