"""Behaviour common to all subcommands: repeated options, `~`, and failing standard streams."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import nq
from nq.bench import cpu
from nq.bench.timing import Result
from nq.cli.main import main
from tests.models.tiny_models import generate_text, save_gguf_model
from tests.support import ROOT

FILE_COMMANDS = [
    "quantize model.gguf --type f16 -o out.gguf",
    "imatrix model.gguf --calibration text.txt --chunks 1 -o out.gguf",
    "bench --json out.json",
]
PRINTING_COMMANDS = [
    "quantize model.gguf --dry-run",
    "inspect model.gguf",
    "inspect model.gguf --json",
    "eval model.gguf --text text.txt --chunks 1",
    "run model.gguf hello --tokens 2",
    "bench",
]


@pytest.fixture(autouse=True)
def benchmark_runs(tmp_path, monkeypatch):
    """Provide the input files and two instant benchmark tables; return the list of their runs."""
    monkeypatch.chdir(tmp_path)
    save_gguf_model("model.gguf")
    Path("text.txt").write_text(generate_text(500), "utf-8")
    runs = []
    cases = {"row": lambda: runs.append("run") or Result("calls/s", 1, {"nq": 0.5})}
    monkeypatch.setattr(cpu, "build_tables", lambda _: {name: (name, cases) for name in "ab"})
    return runs


def get_exit_status(command):
    try:
        main(command.split())
    except SystemExit as error:
        return error.code
    return 0


@contextmanager
def break_stream(name):
    """Make `sys.<name>` a pipe with no reader. Closing it fails if output is still buffered."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="utf-8") as stream, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, name, stream)
        yield


@pytest.mark.parametrize("command", FILE_COMMANDS)
def test_file_is_written_although_stdout_is_broken(command, capsys):
    with break_stream("stdout"):
        assert get_exit_status(command) == 0
    assert Path(command.split()[-1]).stat().st_size
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("command", PRINTING_COMMANDS)
def test_printing_command_stops_quietly_when_stdout_is_broken(command, capsys, benchmark_runs):
    with break_stream("stdout"):
        assert get_exit_status(command) == 1
    assert (capsys.readouterr().err, benchmark_runs) == ("", [])


@pytest.mark.parametrize(
    ("name", "command", "status"),
    [("stdout", "--help", 0), ("stderr", "inspect", 2), ("stderr", "inspect ./absent.gguf", 1)],
)
def test_exit_status_survives_broken_stream(name, command, status):
    with break_stream(name):
        assert get_exit_status(command) == status


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_descriptors_are_not_reused_for_output():
    """C libraries write to descriptors 1 and 2, whichever file has them."""
    script = """if True:
        import os
        from nq.cli.main import main
        main("quantize model.gguf --type f16 -o out.gguf".split())
        main("inspect out.gguf".split())
        assert all(os.path.samestat(os.fstat(n), os.stat(os.devnull)) for n in range(3))
    """
    command = "sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", sys.executable, "-c", script
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=900)
    assert nq.load("out.gguf").keys() == nq.load("model.gguf").keys()


def test_bench_replaces_json_only_with_overwrite(capsys, benchmark_runs):
    (path := Path("out.json")).write_text("notes")
    assert get_exit_status("bench --json out.json") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (path.read_text(), benchmark_runs) == ("notes", [])
    assert get_exit_status("bench --json out.json --overwrite --tables a --tables b") == 0
    assert list(json.loads(path.read_text())) == ["a", "b"]


def test_tilde_in_paths_is_expanded(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    for command in (
        "imatrix ~/model.gguf --calibration=~/text.txt --chunks 1 --output=~/imatrix.gguf",
        "quantize ~/model.gguf --type f16 --imatrix=~/imatrix.gguf --output=~/out.gguf",
        "eval ~/model.gguf --reference=~/model.gguf --text=~/text.txt --chunks 1",
        "run ~/model.gguf hello --tokens 1",
        "inspect ~/out.gguf",
        "bench --json=~/out.json",
    ):
        main(command.split())
    assert {"imatrix.gguf", "out.gguf", "out.json"} <= set(os.listdir(tmp_path))
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("quantize model.gguf -o out.gguf --type q8_0 --type q4_0", "--type"),
        ("quantize model.gguf -o out.gguf --output=other.gguf", "--output"),
        ("quantize model.gguf -o out.gguf --effort fast --effort best", "--effort"),
        ("imatrix model.gguf --calibration text.txt -o out.gguf --chunks 1 --chunks 2", "--chunks"),
        ("eval model.gguf --text text.txt --reference a --reference b", "--reference"),
        ("run model.gguf hello --threads 1 --threads 2", "--threads"),
        ("bench --json a.json --json b.json", "--json"),
    ],
)
def test_repeated_option_is_rejected(command, option, capsys):
    assert get_exit_status(command) == 2
    assert f"{option}: may be given only once" in capsys.readouterr().err
    assert set(os.listdir()) == {"model.gguf", "text.txt"}
