"""The subcommands that run a model: `nq imatrix`, `nq eval` and `nq run`."""

import json
from pathlib import Path

import numpy as np
import pytest

import nq
from nq.cli import imatrix as imatrix_command
from nq.cli import run as run_command
from nq.cli.main import main
from nq.models.calibration.imatrix_collection import collect_imatrix
from nq.models.inference.evaluation import evaluate
from nq.models.inference.generation import generate
from tests.models.tiny_models import generate_text, save_gguf_model

TEXT = generate_text(1500)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_gguf_model("model.gguf")
    save_gguf_model("[red]small.gguf", "q8_0")
    Path("text.txt").write_text(TEXT, "utf-8")


@pytest.mark.parametrize("output", ["out.gguf", "out.DAT"])
def test_imatrix_saves_collected_statistics(output, capsys):
    main(f"imatrix model.gguf --calibration text.txt --chunks 2 -o {output}".split())
    assert capsys.readouterr().out == f"{output}: 15 entries from 1,024 tokens\n"
    loaded = nq.load_imatrix(output)
    for name, stats in collect_imatrix("model.gguf", [TEXT], 2).items():
        np.testing.assert_allclose(loaded[name].values(), stats.values(), 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o out.bin", "must end in"),
        ("-o model-00001-of-00002.gguf --overwrite", "one shard"),
        ("-o missing/out.gguf", "does not exist"),
        ("-o [red]small.gguf", "--overwrite"),
        ("-o model.gguf --overwrite", "another name"),
        ("-o out.gguf --calibration model.gguf", "not UTF-8"),
    ],
)
def test_imatrix_rejects_invalid_paths_before_calibrating(arguments, message, capsys, monkeypatch):
    monkeypatch.delattr(imatrix_command, "collect_imatrix")
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match="1"):
        main(f"imatrix model.gguf --calibration text.txt {arguments}".split())
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


def test_eval_prints_scores_as_json_and_table(capsys):
    [[score]] = evaluate(["[red]small.gguf"], [TEXT], reference="model.gguf", chunks=2)
    command = ["eval", "[red]small.gguf", "--text", "text.txt", "--chunks", "2"]
    main([*command, "--reference", "model.gguf", "--json"])
    expected = {"model": "[red]small.gguf", "text": "text.txt", **score._asdict()}
    assert json.loads(capsys.readouterr().out) == [expected]
    main(command)
    row = ["[red]small.gguf", "text.txt", "510", f"{score.perplexity:.3f}"]
    assert capsys.readouterr().out.splitlines()[1].split() == row
    main([*command, "--reference", "model.gguf"])
    assert capsys.readouterr().out.splitlines()[1].split()[5] == f"{score.kl_divergence:.5f}"


def test_run_prints_generated_text(capsys):
    options = "--tokens 9 --temperature 0.5 --seed 3 --raw"
    main(["run", "model.gguf", "the", *options.split()])
    text = "".join(generate("model.gguf", "the", 9, temperature=0.5, seed=3, raw=True))
    assert text
    assert (
        capsys.readouterr().out
        == run_command.escape_control_characters(text, run_command.PRESERVED_CHARACTERS) + "\n"
    )


def test_run_escapes_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(run_command, "generate", lambda *_, **__: ["a\x1b[2J", "\n\t[red]\r"])
    main(["run", "model.gguf", "the"])
    assert capsys.readouterr().out == "a\\x1b[2J\n\t[red]\\r\n"
