"""Choosing each tensor's type, and writing the quantized file."""
