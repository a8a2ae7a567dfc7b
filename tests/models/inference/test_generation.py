"""Batched generation, sampling, and the use of the chat template."""

import numpy as np
import pytest

from nq.models.inference import generation
from nq.models.inference.decoder import Decoder
from nq.models.inference.generation import generate, generate_tokens
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import save_gguf_model

PROMPTS = [[7, 8, 9], list(range(100, 170)), [300]]


@pytest.fixture
def path(tmp_path):
    return save_gguf_model(
        tmp_path / "model.gguf", pre_tokenizer=None, settings={"context_length": 80}
    )


def generate_continuations(*args, **options):
    steps = list(generate_tokens(*args, **options))
    return [[step[i] for step in steps if i in step] for i in range(len(args[1]))]


def test_greedy_batch_matches_llama_cpp_until_context_is_full(path, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKEN_COUNT", 32)
    completions = generate_continuations(Decoder(path), PROMPTS, 20)
    assert list(map(len, completions)) == [20, 11, 20]
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = compute_llama_cpp_logits(path, [prompt + completion[:-1]])[0, len(prompt) - 1 :]
        np.testing.assert_allclose(
            logits[range(len(completion)), completion], logits.max(1), atol=0.01
        )


def test_stop_token_ends_only_its_own_sequence(path):
    unstopped = generate_continuations(decoder := Decoder(path), PROMPTS, 8)
    stop = unstopped[0][3]
    expected = [completion[: [*completion, stop].index(stop)] for completion in unstopped]
    assert generate_continuations(decoder, PROMPTS, 8, stops={stop}) == expected


def test_samples_follow_the_tempered_distribution_and_the_seed(path):
    decoder, options = Decoder(path), {"temperature": 0.3, "seed": 1}
    weights = np.exp(decoder([[7]])[0, 0].astype(float) / 0.3)
    samples = generate_continuations(decoder, [[7]] * 1000, 1, **options)
    frequencies = np.bincount(np.ravel(samples), minlength=len(weights)) / 1000
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.04)
    assert generate_continuations(decoder, [[7]] * 20, 1, **options) == samples[:20]
    assert generate_continuations(
        decoder, PROMPTS, 5, temperature=1e-320
    ) == generate_continuations(decoder, PROMPTS, 5)


def test_generate_applies_chat_template(path):
    chat = "<|im_start|>user\nthe other<|im_end|>\n<|im_start|>assistant\n"
    completion = list(generate(path, "the other", 12))
    assert completion == list(generate(path, chat, 12, raw=True))
    assert completion != list(generate(path, "the other", 12, raw=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "😀" * 30}, "from 1 to 80 tokens"),
        ({"prompt": "\udcff"}, "surrogates"),
        ({"tokens": 0}, "tokens must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": np.nan}, "temperature must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_invalid_arguments_raise_before_iteration(path, options, message):
    with pytest.raises(ValueError, match=message):
        generate(path, **{"prompt": "a"} | options)
