"""Reading and chunking texts, collecting imatrices, and scoring models against llama.cpp."""

import numpy as np
import pytest

import nq
from nq.models.calibration.imatrix_collection import collect_imatrix, select_calibration_chunks
from nq.models.inference import evaluation, text_chunks
from nq.models.inference.decoder import Decoder
from nq.models.inference.evaluation import evaluate
from nq.models.tokenization.tokenizer import Tokenizer
from tests.models.llama_cpp_reference import compute_llama_cpp_logits
from tests.models.tiny_models import VOCABULARIES, generate_text, save_gguf_model
from tests.support import measure_peak_memory

TEXT, OTHER = generate_text(1500), generate_text(1500, seed=1)


@pytest.fixture
def path(tmp_path):
    return save_gguf_model(tmp_path / "model.gguf")


def encode_chunks(text, chunk_count, pre_tokenizer="smollm", **options):
    tokens = Tokenizer(VOCABULARIES[pre_tokenizer]).encode(text, **options)
    return np.reshape(tokens[: chunk_count * 512], (chunk_count, 512))


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_read_text_drops_bom_and_normalizes_newlines(newline, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8-sig", newline=newline)
    assert text_chunks.read_text(tmp_path / "a.txt") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("é".encode("utf-16"), "a.txt is not UTF-8"),
        ("plain words".encode("utf-16-le"), "as UTF-16 does"),
        ("a\nb\ncafé\n".encode("cp1252"), "not UTF-8 text, in line 3"),
        (b" \n", "a.txt holds no"),
    ],
)
def test_read_text_rejects_empty_and_non_utf8_files(data, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(nq.FileFormatError, match=message):
        text_chunks.read_text(tmp_path / "a.txt")


def test_chunks_alternate_between_texts_and_start_with_bos(tmp_path):
    decoder = Decoder(save_gguf_model(tmp_path / "model.gguf", pre_tokenizer=None))
    first, short, second, third = select_calibration_chunks(
        decoder, [TEXT * 9, "the other a", OTHER], 4
    )
    expected = [encode_chunks(text, 2, None, bos=True) for text in (TEXT, OTHER)]
    expected[0][:, 0] = 1
    np.testing.assert_array_equal([first, third, second], [*expected[0], expected[1][0]])
    assert short.tolist() == Tokenizer(VOCABULARIES[None]).encode("the other a", bos=True)


@pytest.mark.parametrize(("tied", "head"), [(False, "output"), (True, "token_embd")])
def test_imatrix_sums_squared_inputs_of_each_layer(tied, head, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "MAX_STATE_BYTES", 2 * 512 * 64 * 4)
    path, chunks, fractions = (
        save_gguf_model(tmp_path / "model.gguf", tied=tied),
        encode_chunks(TEXT, 3),
        [],
    )
    entries = collect_imatrix(
        path, [TEXT], 3, lambda completed, total: fractions.append(completed / total)
    )
    weights = nq.load(path)
    linears = {name for name, w in weights.items() if w.ndim == 2 and name.startswith("blk")}
    assert set(entries) == linears | {f"{head}.weight"}
    assert {stats.rows for stats in entries.values()} == {3 * 512}
    assert fractions == [step / 6 for step in range(7)]

    x = weights["token_embd.weight"][chunks.ravel()].astype(float)
    x *= weights["blk.0.attn_norm.weight"] / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(entries["blk.0.attn_v.weight"].sums, (x * x).sum(0), 1e-5)
    # The head's inputs follow from llama.cpp's logits, since it has more rows than columns.
    logits = compute_llama_cpp_logits(path, chunks).reshape(3 * 512, -1)
    x = np.linalg.lstsq(weights[f"{head}.weight"], logits.T)[0]
    np.testing.assert_allclose(entries[f"{head}.weight"].sums, (x * x).sum(1), 2e-3)


def test_scores_match_llama_cpp_logits(path, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "MAX_STATE_BYTES", 2 * 512 * 64 * 4)
    monkeypatch.setattr(evaluation, "MAX_LOGIT_COUNT", 100_000)
    head = nq.load(path)["output.weight"]
    other = save_gguf_model(
        tmp_path / "other.gguf", tensors={"output.weight": head + head[::-1] / 2}
    )
    [same, _], [score, _] = evaluate([path, other], [TEXT, OTHER], reference=path, chunks=3)

    chunks = encode_chunks(TEXT, 3)
    reference, candidate = (
        compute_llama_cpp_logits(p, chunks)[:, 256:-1].astype(float) for p in (path, other)
    )
    reference, candidate = (
        x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (reference, candidate)
    )
    targets = chunks[:, 257:, None]
    perplexities = [
        np.exp(-np.take_along_axis(x, targets, 2).mean()) for x in (candidate, reference)
    ]
    divergence = (np.exp(reference) * (reference - candidate)).sum(-1)
    error = divergence.std(ddof=1) / divergence.size**0.5
    assert score[:5] == pytest.approx((765, *perplexities, divergence.mean(), error), 1e-3)
    agreement = np.mean(reference.argmax(-1) == candidate.argmax(-1))
    assert score.top_token_agreement == pytest.approx(agreement, abs=0.005)
    assert same[2:] == (same.perplexity, 0, 0, 1)
    assert evaluate([other], [TEXT], chunks=3) == [[evaluation.Score(*score[:2])]]


def test_peak_memory_is_independent_of_block_and_chunk_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "MAX_STATE_BYTES", 1)
    shallow, deep = (
        save_gguf_model(tmp_path / f"{n}.gguf", "q8_0", hidden_size=256, block_count=n)
        for n in (1, 12)
    )
    for measure in (
        lambda path, chunks: collect_imatrix(path, [TEXT * 4], chunks),
        lambda path, chunks: evaluate([path], [TEXT * 4], reference=path, chunks=chunks),
    ):
        baseline = measure_peak_memory(lambda: measure(shallow, 2))  # noqa: B023
        assert measure_peak_memory(lambda: measure(deep, 2)) < baseline + 2e6  # noqa: B023
        assert measure_peak_memory(lambda: measure(shallow, 16)) < baseline + 2e6  # noqa: B023


def test_nan_weights_raise(tmp_path):
    path = save_gguf_model(
        tmp_path / "bad.gguf", tensors={"blk.1.ffn_norm.weight": np.full(64, np.nan, "f4")}
    )
    with pytest.raises(ValueError, match="logits are not finite"):
        evaluate([path], [TEXT])
    with pytest.raises(ValueError, match=r"blk\.1\.ffn_gate\.weight: .* not finite"):
        collect_imatrix(path, [TEXT])


def test_invalid_arguments_raise(path, tmp_path):
    other = save_gguf_model(tmp_path / "other.gguf", pre_tokenizer=None)
    for error, message, call in [
        (TypeError, "list of strings", lambda: collect_imatrix(path, TEXT)),
        (TypeError, "models must be a list", lambda: evaluate(path, [TEXT])),
        (ValueError, "texts must not be empty", lambda: collect_imatrix(path, [])),
        (ValueError, "chunks must be at least 1", lambda: collect_imatrix(path, [TEXT], 0)),
        (ValueError, "text 2 is too short", lambda: evaluate([path], [TEXT, "a"])),
        (ValueError, "tokens differ", lambda: evaluate([other], [TEXT], reference=path)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_error_identifies_the_unsupported_model(tmp_path):
    valid = save_gguf_model(tmp_path / "valid.gguf")
    unsupported = save_gguf_model(
        tmp_path / "unsupported.gguf", tensors={"extra.weight": np.zeros(4, np.float32)}
    )
    with pytest.raises(ValueError, match="model 2: cannot run"):
        evaluate([valid, unsupported], [generate_text(100)], reference=valid)
