"""asv benchmarks of the time, peak memory and error of each CPU operation, in every format."""

import itertools

import numpy as np

import nq
from nq.bench import data

FORMATS = list(nq.formats)
WIDTH = 4096
FIRST_USE_SCRIPT = (
    "import numpy as np, nq; x = np.ones((1, 256), 'f4'); x @ nq.quantize(x, 'q4_k').T"
)


def compile_kernels(benchmark):
    """Fill the kernel cache in `setup_cache`'s process, so that no peak includes the compiler.

    asv identifies a `setup_cache` by its source line, so the classes cannot inherit one.
    """
    for parameters in itertools.product(*benchmark.params):
        benchmark.setup(*parameters)


class Quantize:
    params = (FORMATS, (True, False))
    param_names = ("format", "imatrix")
    timeout = 600

    def setup_cache(self):
        compile_kernels(self)

    def setup(self, format, use_imatrix):
        self.weight = data.generate_weights(256, WIDTH)
        self.imatrix = data.generate_imatrix(WIDTH) if use_imatrix else None
        self.quantized = nq.quantize(self.weight, format, self.imatrix)

    def time_quantize(self, format, use_imatrix):
        nq.quantize(self.weight, format, self.imatrix)

    peakmem_quantize = time_quantize

    def track_error(self, format, use_imatrix):
        return data.compute_relative_error(nq.dequantize(self.quantized), self.weight, self.imatrix)


class Dequantize:
    params = (FORMATS,)
    param_names = ("format",)

    def setup(self, format):
        self.w = data.generate_qarray(nq.formats[format], WIDTH, WIDTH)
        self.out = nq.dequantize(self.w)

    def time_dequantize(self, format):
        nq.dequantize(self.w, out=self.out)


class Matmul:
    params = (FORMATS, (1, 8, 512), ("int8", "float32"))
    param_names = ("format", "tokens", "act")
    timeout = 600

    def setup_cache(self):
        compile_kernels(self)

    def setup(self, format, token_count, act):
        self.w = data.generate_qarray(nq.formats[format], WIDTH, WIDTH)
        self.x = data.generate_activations(token_count, WIDTH)
        self.y = nq.matmul(self.x, self.w.T, act=act)

    def time_matmul(self, format, token_count, act):
        nq.matmul(self.x, self.w.T, act=act)

    peakmem_matmul = time_matmul

    def track_error(self, format, token_count, act):
        return data.compute_relative_error(self.y, self.x @ nq.dequantize(self.w, np.float64).T)


class Imatrix:
    params = ((1, 512, 4096),)
    param_names = ("tokens",)
    timeout = 600

    def setup_cache(self):
        compile_kernels(self)

    def setup(self, token_count):
        self.x = data.generate_activations(token_count, WIDTH)
        self.stats = nq.Imatrix(WIDTH).update(self.x)

    def time_update(self, token_count):
        self.stats.update(self.x)

    peakmem_update = time_update


def timeraw_import():
    return "import nq"


def timeraw_first_use_from_the_cache():
    return FIRST_USE_SCRIPT


timeraw_first_use_from_the_cache.setup = lambda: exec(FIRST_USE_SCRIPT, {})
