"""Benchmarks of the GPU kernels, which are skipped if there is no GPU."""

import nq
from nq.bench import data, gpu
from nq.bench.graphs import get_first_gpu

FORMATS = list(nq.formats)


def require_gpu():
    try:
        get_first_gpu()
    except (ImportError, RuntimeError) as error:
        raise NotImplementedError(str(error)) from None  # makes asv skip the benchmark


class Quantize:
    params = (FORMATS,)
    param_names = ("format",)

    def setup(self, format):
        require_gpu()
        self.weight = gpu.copy_to_gpu(data.generate_weights(4096, 4096))
        self.imatrix = data.generate_imatrix(4096)
        self.time_quantize(format)

    def time_quantize(self, format):
        nq.quantize(self.weight, format, self.imatrix)


class Matmul:
    params = (FORMATS, (1, 8))
    param_names = ("format", "tokens")

    def setup(self, format, tokens):
        require_gpu()
        w = data.generate_qarray(nq.formats[format], 65536, 8192).to_device("cuda")
        x = gpu.copy_to_gpu(data.generate_activations(tokens, 8192))
        self.run_products = gpu.bind_call_batch(lambda: x @ w.T)
        self.run_products()

    def time_twenty_products(self, format, tokens):
        self.run_products()
