"""Sample tensors and metadata, and helpers, for the tests of file formats."""

import gguf
import numpy as np

import nq
from nq.bench import data
from tests.support import DTYPES, generate_normal

SUFFIXES = [".gguf", ".safetensors", ".uqff"]
METADATA = {
    "text": "naïve \n\x1b[0m",
    "flag": True,
    **{
        f"scalar.{code}": np.dtype(code).type(7)
        for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
    },
    "numbers": np.array([1, -2], np.int16),
    "no numbers": np.array([], np.float64),
    "flags": np.array([True, False]),
    "words": ["a", "", "\udcff"],
    "nested": [np.array([1.5], np.float32), ["b"], [["c"]]],
}


def make_sample_tensors():
    return {
        "blk.0.up.weight": nq.quantize(generate_normal(2, 3, 256), "q4_k"),
        "blk.0.up.bias": generate_normal(3),
        "blk.1.up.weight": nq.quantize(generate_normal(5, 3), nq.Int8(symmetric=False)).T,
        "codes": np.arange(5, dtype=np.int8),
        "scalar": np.array(2.5, np.float32),
        "empty": generate_normal(0, 3),
        "swapped": generate_normal(4, 6).astype(">f4")[::-1, ::2],
        **{f"{np.dtype(dtype)}.weight": generate_normal(3, 7).astype(dtype) for dtype in DTYPES},
    }


def write_with_gguf(path, tensors, alignment=None, name="model", **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name(name)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, tensor in tensors.items():
        is_quantized = isinstance(tensor, nq.QArray)
        raw_dtype = gguf.GGMLQuantizationType(tensor.format.ggml_id) if is_quantized else None
        writer.add_tensor(
            key, data.get_block_bytes(tensor) if is_quantized else tensor, raw_dtype=raw_dtype
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_same_tensors(actual, expected):
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        if isinstance(tensor, nq.QArray):
            assert (actual[name].format, actual[name].shape) == (tensor.format, tensor.shape)
            assert actual[name].tobytes() == tensor.tobytes()
        else:
            np.testing.assert_array_equal(
                actual[name], tensor.astype(tensor.dtype.name), strict=True
            )
