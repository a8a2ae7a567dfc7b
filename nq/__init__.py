"""Quantize weights to ggml's block formats, and multiply by them, on NumPy arrays."""

from nq.kernels.startup import defer_signals as _defer_signals

with _defer_signals():  # an interrupted NumPy cannot be imported a second time
    import numpy  # noqa: F401

from nq.arrays.dequantization import dequantize
from nq.arrays.gather_matmul import gather_matmul
from nq.arrays.matmul import matmul
from nq.arrays.qarray import QArray, concatenate
from nq.arrays.quantization import quantize
from nq.blocks.catalog import FORMATS as formats  # noqa: N811
from nq.blocks.format import Format
from nq.blocks.int8 import Int8
from nq.core.devices import get_num_threads, set_num_threads
from nq.deferred.lazy_array import Lazy, lazy
from nq.io.imatrix_files import load_imatrix, save_imatrix
from nq.io.loading import load
from nq.io.reading import FileFormatError
from nq.io.saving import save
from nq.io.weights import Weights
from nq.layers.embedding import Embedding
from nq.layers.linear import Linear
from nq.layers.pending import Pending, quantize_layers
from nq.stats.covariance import Covariance
from nq.stats.imatrix import Imatrix

__version__ = "0.1.0"
__all__ = [
    "Covariance",
    "Embedding",
    "FileFormatError",
    "Format",
    "Imatrix",
    "Int8",
    "Lazy",
    "Linear",
    "Pending",
    "QArray",
    "Weights",
    "concatenate",
    "dequantize",
    "formats",
    "gather_matmul",
    "get_num_threads",
    "lazy",
    "load",
    "load_imatrix",
    "matmul",
    "quantize",
    "quantize_layers",
    "save",
    "save_imatrix",
    "set_num_threads",
]
