"""Quantize GPT-2's first attention projection with an imatrix from its real inputs."""

import timeit
from pydoc_data.topics import topics

import numpy as np

import nq
from nq.core.optional_dependencies import require_extra

with require_extra("example"):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
CHUNK_COUNT, CONTEXT_LENGTH = 16, 512


def load_real_layer() -> tuple[np.ndarray, np.ndarray]:
    """Return the (out, in) weight, and its inputs when GPT-2 runs on Python's reference manual."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.0, or 0.23
    text = " ".join(" ".join(topics.values()).split())
    ids = np.array(encoder.encode(text).ids[: CHUNK_COUNT * CONTEXT_LENGTH]).reshape(
        CHUNK_COUNT, CONTEXT_LENGTH
    )
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        get_tensor = file.get_tensor
        hidden = get_tensor("wte.weight")[ids] + get_tensor("wpe.weight")[:CONTEXT_LENGTH]
        hidden -= hidden.mean(-1, keepdims=True)
        hidden /= np.sqrt(hidden.var(-1, keepdims=True) + 1e-5)
        inputs = hidden * get_tensor("h.0.ln_1.weight") + get_tensor("h.0.ln_1.bias")
        return get_tensor("h.0.attn.c_attn.weight").T, inputs


def generate_layer() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((CHUNK_COUNT, CONTEXT_LENGTH, 768)) * rng.lognormal(size=768)
    return rng.standard_normal((2304, 768), np.float32) * 0.02, inputs.astype(np.float32)


def measure_microseconds(call, *args) -> float:
    call(*args)  # the first call compiles
    return 1e6 * min(timeit.repeat(lambda: call(*args), number=1, repeat=30))


def main() -> None:
    try:
        weight, inputs = load_real_layer()
        print(f"{MODEL}, first attention projection, {weight.shape}")
    except OSError as error:
        print(f"Cannot fetch {MODEL} ({type(error).__name__}), so using generated weights.")
        weight, inputs = generate_layer()

    stats = nq.Imatrix(weight.shape[1]).update(inputs[:-1])
    x = inputs[-1]  # held out
    reference = x @ weight.T
    print(stats, "\nKernels compile on first use, and are then cached.\n")

    def compute_error(w: nq.QArray) -> float:
        return np.linalg.norm(x @ w.T - reference) / np.linalg.norm(reference)

    def format_timings(w) -> str:
        return "".join(f"{measure_microseconds(lambda a: a @ w.T, a):11,.0f} us" for a in (x[0], x))

    print("             size    error  no imatrix   quantize       1 token    512 tokens")
    for format in ("q8_0", "q6_k", "q4_k", "q4_0"):
        w = nq.quantize(weight, format, imatrix=stats)
        errors = f"{compute_error(w):9.2%}{compute_error(nq.quantize(weight, format)):12.2%}"
        quantize_milliseconds = measure_microseconds(nq.quantize, weight, format, stats) / 1000
        timings = f"{quantize_milliseconds:8.1f} ms{format_timings(w)}"
        print(f"{format:8}{w.nbytes / 1e6:6.2f} MB{errors}{timings}")
    timings = format_timings(np.ascontiguousarray(weight))
    print(f"{'NumPy':8}{weight.nbytes / 1e6:6.2f} MB{'':32}{timings}")


if __name__ == "__main__":
    main()
