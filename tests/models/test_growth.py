"""Peak memory and the number of Python calls grow at most linearly with each kind of input.

Each `prepare_*` function writes an input of size `count`, and returns the workload to measure.
"""

import cProfile
import gc
import itertools
import json
import pstats
import string

import numpy as np
import pytest

import nq
from nq import models
from nq.cli.main import main
from tests.models.tiny_models import (
    VOCABULARIES,
    build_checkpoint,
    build_sentencepiece_json,
    generate_text,
    list_merges,
    save_gguf_model,
    write_checkpoint,
)
from tests.support import generate_normal, measure_peak_memory

ROW = generate_normal(2, 32)


def prepare_commands(model, directory):
    def run_commands():
        main(["inspect", str(model)])
        options = "--type", "f16", "--overwrite", "-o", str(directory / "out.gguf")
        main(["quantize", str(model), *options])

    return run_commands


def prepare_tensors(directory, count):
    tensors = {f"blk.{n}.ffn_up.weight": ROW for n in range(count)}
    nq.save(directory / "in.gguf", tensors, {"general.architecture": "llama"})
    return prepare_commands(directory / "in.gguf", directory)


def prepare_metadata(directory, count):
    keys = {f"key.{n}": [n, n] for n in range(count)} | {"text": "a" * 100 * count}
    nq.save(directory / "in.uqff", {"w": ROW}, keys)
    return prepare_commands(directory / "in.uqff", directory)


def prepare_shards(directory, count):
    weight_map = {str(n): f"{n}.safetensors" for n in range(count)}
    for name, file in weight_map.items():
        nq.save(directory / file, {name: ROW}, {name: "a key of its own"})
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return prepare_commands(directory, directory)


def prepare_imatrix(directory, count):
    prepare_tensors(directory, count)
    entries = dict.fromkeys(nq.load(directory / "in.gguf"), nq.Imatrix(32).update(ROW))
    nq.save_imatrix(directory / "in.dat", entries)
    return lambda: models.plan_model(directory / "in.gguf", "q4_0", imatrix=directory / "in.dat")


def prepare_vocabulary(directory, count):
    spec = build_sentencepiece_json()
    words = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    for word in itertools.islice(itertools.chain.from_iterable(words), count):
        spec["model"]["vocab"].setdefault("".join(word), len(spec["model"]["vocab"]))
    spec["model"]["merges"] = list_merges(spec["model"]["vocab"])
    config, tensors = build_checkpoint(
        tie_word_embeddings=True, vocab_size=len(spec["model"]["vocab"])
    )
    tensors["model.embed_tokens.weight"] = np.zeros((config["vocab_size"], 64), np.float16)
    write_checkpoint(directory, config, tensors, spec)
    return lambda: models.Tokenizer(models.open_model(directory).metadata)


def prepare_text(directory, count):
    (directory / "a.txt").write_text(generate_text(count), "utf-8")
    model = save_gguf_model(directory / "in.gguf", block_count=1)
    return lambda: models.evaluate([model], [models.read_text(directory / "a.txt")])


def prepare_one_word(directory, count):
    tokenizers = [models.Tokenizer(keys) for keys in VOCABULARIES.values()]
    return lambda: [
        tokenizer.encode(letter * count) for tokenizer in tokenizers for letter in "a 中"
    ]


@pytest.mark.parametrize(
    ("prepare_workload", "count"),
    [
        (prepare_tensors, 30), (prepare_metadata, 30), (prepare_shards, 10), (prepare_imatrix, 30),
        (prepare_vocabulary, 1000), (prepare_text, 400), (prepare_one_word, 1000),
    ],
)  # fmt: skip
def test_growth_is_linear(prepare_workload, count, tmp_path_factory):
    costs = []
    for size in (count, 10 * count):
        workload = prepare_workload(tmp_path_factory.mktemp("growth"), size)
        # A collection empties CPython's free lists. tracemalloc does not see their reuse, which
        # would hide up to 2,000 tuples of each length: much of the small input's memory.
        memory = measure_peak_memory(lambda workload=workload: (workload(), gc.collect()))
        with cProfile.Profile() as profile:
            workload()
        costs.append((memory, pstats.Stats(profile).total_calls))
    assert np.divide(costs[1], costs[0]).max() < 13
