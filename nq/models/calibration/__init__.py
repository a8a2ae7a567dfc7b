"""Imatrix collection, smoothing, sensitivity estimation and reconstruction."""
