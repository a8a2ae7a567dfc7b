"""The CUDA backend: GPU memory, kernels and launches. It is imported on first use."""

import warnings

import numpy as np

# While it is imported, numba-cuda 0.30 uses an alias and a unit that NumPy 2.5 retired.
vars(np).setdefault("row_stack", np.vstack)
warnings.filterwarnings("ignore", "The 'generic' unit", DeprecationWarning, r"numba\.cuda\.")
