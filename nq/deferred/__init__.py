"""Lazy values, and the fused operations that evaluate them."""
