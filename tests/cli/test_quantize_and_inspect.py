"""The `nq quantize` and `nq inspect` subcommands, on tiny models."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nq
from nq import models
from nq.cli.main import main
from tests.fuzzing import ESCAPE
from tests.models.tiny_models import (
    build_checkpoint,
    generate_text,
    save_checkpoint,
    save_gguf_model,
    write_checkpoint,
)
from tests.support import ROOT, generate_normal, run_script


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"), hidden_size=96, intermediate_size=256)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs `nq` in `tmp_path` and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_main(*arguments):
        try:
            main(list(map(str, arguments)))
        except SystemExit as error:
            return error.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run_main


def test_dry_run_reports_output_size_without_writing(checkpoint_directory, run_cli):
    options = "--type", "Q8_0", "--tensor-type", "blk.0.attn_v=q6_k", "--output-tensor-type", "f16"
    status, output, _ = run_cli(
        "quantize", checkpoint_directory, *options, "--dry-run", "-o", "out.gguf"
    )
    assert (status, os.listdir()) == (0, [])
    assert re.search(r"blk.0.attn_v.weight +48 x 96 +f32 +q8_0 +4.9 kB +q6_k\n", output)
    assert "q6_k, which does not fit a width of 96" in output

    status, summary, errors = run_cli("quantize", checkpoint_directory, *options, "-o", "out.gguf")
    assert (status, errors) == (0, "")
    assert f"Would write {os.path.getsize('out.gguf'):,} bytes" in output
    report = json.loads(run_cli("inspect", "out.gguf", "--json")[1])
    assert report["tensors"]["output.weight"] == {"type": "f16", "shape": [512, 96], "bytes": 98304}
    assert report["metadata"]["llama.attention.layer_norm_rms_epsilon"] == 1e-5
    assert (
        f"{report['bits_per_weight']:.2f} bits per weight, 1 of 21 tensors in a fallback" in summary
    )


def test_overwrite_replaces_output_but_not_calibration_input(
    checkpoint_directory, run_cli, tmp_path
):
    (tmp_path / "notes.txt").write_text(generate_text(900), "utf-8")
    (tmp_path / "out.gguf").write_text("old")
    command = (
        "quantize",
        checkpoint_directory,
        "--type",
        "q8_0",
        "--calibration",
        "notes.txt",
        "-o",
        "out.gguf",
    )
    status, _, errors = run_cli(*command)
    assert (status, (tmp_path / "out.gguf").read_text()) == (1, "old")
    assert "--overwrite" in errors
    assert run_cli(*command, "--chunks", 1, "--overwrite")[0] == 0
    assert nq.load("out.gguf").metadata["quantize.imatrix.chunks_count"] == 1
    os.symlink("notes.txt", "link.gguf")
    assert "also an input" in run_cli(*command[:-1], "link.gguf", "--overwrite")[2]


def test_best_effort_fits_size_budget(checkpoint_directory, run_cli, monkeypatch):
    monkeypatch.setattr("nq.models.planning.knapsack.CANDIDATE_TYPES", ("q4_0", "q8_0"))
    command = (
        "quantize",
        checkpoint_directory,
        "--effort",
        "best",
        "--size",
        "0.25MB",
        "--chunks",
        1,
    )
    status, output, _ = run_cli(*command, "--dry-run")
    assert (status, os.listdir()) == (0, [])
    status, summary, errors = run_cli(*command, "-o", "out.gguf")
    assert (status, errors, os.listdir()) == (0, "", ["out.gguf"])
    assert 245_000 < (size := os.path.getsize("out.gguf")) <= 250_000
    assert f"Would write {size:,} bytes" in output
    assert re.search(r"\nq4_0 +\d+ .*\nq8_0 +\d+ ", summary)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 1, "name the output"),
        ("second.gguf -o out.gguf", 2, "unrecognized arguments: second.gguf"),
        ("-o out.gguf --type q9", 1, "unknown recipe 'q9'; choose from"),
        ("-o out.gguf --strict", 1, "96 wide"),
        ("-o out.gguf --size 1kB", 1, "the smallest possible file is"),
        ("-o out.gguf --bpw 4 --type q4_0", 2, "not allowed with"),
        ("-o out.gguf --tensor-type attn_v", 1, "REGEX=TYPE"),
        ("-o out.gguf --imatrix absent.gguf", 1, "absent.gguf: No such file"),
        ("-o out.gguf --imatrix a --calibration b", 2, "not allowed with"),
        ("-o out.gguf --chunks 3", 1, "only to calibration"),
        ("-o out.gguf --threads 0", 1, "threads must be from 1"),
        ("-o . --overwrite", 1, "It is a directory"),
        ("-o nowhere/out.gguf", 1, "nowhere: The directory does not exist"),
    ],
)
def test_errors_are_printed_on_one_line(arguments, status, cause, checkpoint_directory, run_cli):
    actual_status, output, errors = run_cli("quantize", checkpoint_directory, *arguments.split())
    assert (actual_status, output, os.listdir()) == (status, "", [])
    assert re.fullmatch(rf"nq: .*{re.escape(cause)}.*\n", errors)


def test_markup_and_control_characters_from_files_are_not_interpreted(run_cli):
    name = "[bold]:smile:\x1b[2J\n.weight"
    metadata = {"general.architecture": "x", name: name, "odd": [np.nan], "bytes": "\udcff"}
    nq.save("in.gguf", {name: np.full((2, 32), np.nan)}, metadata)
    for command in ("inspect", "quantize --dry-run", "quantize --type f16 -o out.gguf"):
        output = "".join(run_cli(*command.split(), "in.gguf")[1:])
        assert r"[bold]:smile:\x1b[2J" in output
        assert "\x1b" not in output
    report = json.loads(run_cli("inspect", "in.gguf", "--json")[1], parse_constant=pytest.fail)
    assert report["metadata"][name] == name


@pytest.mark.skipif(sys.platform == "win32", reason="Windows file names cannot hold control codes")
def test_every_command_escapes_paths_metadata_and_entry_names(run_cli):
    unsafe_name, template = f"[red]{ESCAPE}", f"{{{{ raise_exception('[red]{ESCAPE}') }}}}"
    Path(unsafe_name).write_text(generate_text(20), "utf-8")
    save_gguf_model(f"{unsafe_name}.gguf")
    save_gguf_model("causal.gguf", settings={"attention.causal": unsafe_name})
    write_checkpoint(Path("template"), *build_checkpoint(), chat_template=template)
    save_checkpoint(Path("class"), architectures=[unsafe_name])
    nq.save_imatrix("names.dat", {unsafe_name: nq.Imatrix(32).update(generate_normal(32))})
    for command in (
        f"quantize {unsafe_name}.gguf --type f16 -o {unsafe_name}-f16.gguf",
        f"quantize {unsafe_name}.gguf --imatrix names.dat --dry-run",
        f"quantize {unsafe_name}.gguf --tensor-type {ESCAPE[0]}\\[red]=f16 --dry-run",
        f"imatrix {unsafe_name}.gguf --calibration {unsafe_name} -o {unsafe_name}.dat",
        f"eval {unsafe_name}.gguf --text {unsafe_name}",
        f"inspect {unsafe_name}",
        f"inspect a {unsafe_name}",
        "inspect names.dat",
        "run causal.gguf a",
        "run template a",
        "run class a",
    ):
        output = "".join(run_cli(*command.split())[1:])
        assert "[red]" in output, command
        assert output.replace("\n", "").isprintable(), command


def test_one_long_name_does_not_widen_every_line(run_cli):
    nq.save("in.safetensors", {name: generate_normal(1) for name in ("a" * 10_000, *"bcdefgh")})
    assert 10_000 < len(run_cli("inspect", "in.safetensors")[1]) < 12_000


@pytest.mark.parametrize("command", ["inspect --json", "quantize --dry-run --type q8_0"])
def test_inspect_and_dry_run_download_no_weights(
    command, checkpoint_directory, run_cli, monkeypatch
):
    hub, cache = pytest.importorskip("huggingface_hub"), Path("cache", checkpoint_directory.name)
    cache.mkdir(parents=True)
    stored = nq.load(checkpoint_directory).items()
    header = {name: SimpleNamespace(dtype="F32", shape=list(w.shape)) for name, w in stored}
    hub_metadata = SimpleNamespace(files_metadata={"": SimpleNamespace(tensors=header)})

    def download_snapshot(name, allow_patterns, revision=None):
        for pattern in allow_patterns:
            for path in checkpoint_directory.glob(pattern):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(hub, "get_safetensors_metadata", lambda *_, **__: hub_metadata)
    uncached_result = run_cli(*command.split(), "owner/name")
    assert (uncached_result[0], list(cache.glob("*.safetensors"))) == (0, [])
    models.open_model("owner/name")
    monkeypatch.setattr(hub, "get_safetensors_metadata", None)  # the cache must suffice
    assert run_cli(*command.split(), "owner/name") == uncached_result


@pytest.mark.parametrize("suffix", [".gguf", ".dat", ".cimatrix"])
def test_inspect_lists_imatrix_entries(suffix, run_cli):
    nq.save_imatrix(f"in{suffix}", {"up": nq.Imatrix(32).update(np.full((512, 32), 3.0))})
    entry = json.loads(run_cli("inspect", f"in{suffix}", "--json")[1])["entries"]["up"]
    assert (entry["columns"], entry["mean"]) == (32, 9)
    assert re.search(r"\nup +32 +\d+ +9 +9\n", run_cli("inspect", f"in{suffix}")[1])


def test_inspect_reports_expert_coverage_and_corrupt_files(run_cli, tmp_path):
    stats = nq.Imatrix(32, experts=4).update(generate_normal(2, 32), np.array([[0], [3]]))
    nq.save_imatrix("in.gguf", {"up": stats})
    assert "2 of 4" in run_cli("inspect", "in.gguf")[1]
    (tmp_path / "short.gguf").write_bytes((tmp_path / "in.gguf").read_bytes()[:-100])
    (tmp_path / "notes.txt").write_text("Some notes, and no model at all.")
    assert "truncated" in run_cli("inspect", "short.gguf")[2]
    assert "neither GGUF nor safetensors" in run_cli("inspect", "notes.txt")[2]


INTERRUPTING_SCRIPT = """
import os, resource, sys
from nq.cli.main import main
from nq.models.planning import quantization_plan
def cast_rows(*arguments, original=quantization_plan._cast_rows):
    {}
    return original(*arguments)
quantization_plan._cast_rows = cast_rows
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize(
    ("event", "status"),
    [
        *((f"os.kill(os.getpid(), {number})", 128 + number) for number in (2, 15)),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))", 1),  # like a full disk
    ],
)
def test_interrupted_write_leaves_no_file(event, status, checkpoint_directory, tmp_path):
    command = "quantize", checkpoint_directory, "--type", "f16", "-o", tmp_path / "out.gguf"
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPTING_SCRIPT.format(event), *command],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    )
    assert (process.returncode, os.listdir(tmp_path)) == (status, [])
    assert re.fullmatch(r"nq: .*out\.gguf: .*\n" if status == 1 else "", process.stderr)


def test_help_does_not_import_slow_dependencies():
    script = """
        import contextlib, sys
        from nq import models
        from nq.cli.main import main
        with contextlib.suppress(SystemExit):
            main(["quantize", "--help"])
        slow_modules = {"numba", "gguf", "ml_dtypes", "tokenizers", "huggingface_hub", "rich"}
        print("imported:", *slow_modules & sys.modules.keys())
    """
    output = run_script(script)
    assert "--allow-requantize" in output
    assert output.endswith("imported:")
