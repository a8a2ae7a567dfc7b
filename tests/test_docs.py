"""The documentation's examples run, on a tiny substitute model, and its links resolve."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from nq.cli.main import main
from tests.core.test_optional_dependencies import EXTRAS
from tests.models.tiny_models import generate_text, save_checkpoint
from tests.support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DEVELOPMENT_TOOLS = {"python3", "pytest", "asv", "ruff", "mypy", "lint-imports"}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Preludes define the names that `py` blocks may assume. `python` blocks are self-contained.
MODEL_PRELUDE = """
import nq
from nq import models
model, texts = "MODEL", [models.read_text("notes.txt")]
"""
GPU_PRELUDE = """
import types, numpy as np, nq
weight, numpy_x = np.ones((2, 256), np.float32), np.ones((1, 256), np.float32)
stats, stream, cupy = nq.Imatrix(256).update(numpy_x), None, types.SimpleNamespace(asarray=id)
cupy_array, cupy_x, cupy_y = (
    nq.dequantize(nq.quantize(x, nq.Int8()).to_device("cuda"))
    for x in (weight, numpy_x, numpy_x @ weight.T)
)
cupy_batches = [cupy_x]
"""
PARSE_ARGUMENTS_SCRIPT = """
import argparse, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda parser: sys.exit(parse(parser) and print("parsed"))
sys.argv, sys.path[0] = sys.argv[1:], "scripts"
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def find_code_blocks(page, language):
    return [code for tag, code in CODE_BLOCK.findall(page.read_text("utf-8")) if tag == language]


def parametrize_pages(*languages):
    cases = [(page, tag) for page in PAGES for tag in languages if find_code_blocks(page, tag)]
    ids = [f"{page.stem}-{tag}" for page, tag in cases]
    return pytest.mark.parametrize(("page", "language"), cases, ids=ids)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """The files that the examples name. A local directory shadows the hub name."""
    monkeypatch.chdir(tmp_path)
    for name in ("MODEL", HUB_NAME):
        save_checkpoint(tmp_path / name, max_position_embeddings=128)
    for name in ("notes.txt", "code.py", "test.txt"):
        Path(name).write_text(generate_text(200), "utf-8")
    shutil.copy(ROOT / "README.md", tmp_path)
    for name in ("q4.gguf", "q2.gguf"):
        main(["quantize", "MODEL", "--type", "q4_0", "-o", name])


@parametrize_pages("python", "py")
def test_python_examples_run(page, language, tmp_path, request):
    prelude = ""
    if page.stem == "gpu":
        pytest.importorskip("numba_cuda")
        prelude = GPU_PRELUDE
    elif language == "py":
        request.getfixturevalue("example_files")
        prelude = MODEL_PRELUDE
    script = prelude + "".join(find_code_blocks(page, language)) + "print('ran')"
    # One thread, because BLAS threads are very slow when other tests occupy the cores.
    settings = {"NUMBA_ENABLE_CUDASIM": 1, "NUMBA_NUM_THREADS": 1}
    assert run_python("-W", "error", "-c", script, cwd=tmp_path, **settings).endswith("ran")


@parametrize_pages("sh")
@pytest.mark.usefixtures("example_files")
def test_shell_commands_run_or_parse(page, language, monkeypatch, set_threads):
    """Installing, testing and timing take minutes, so those commands are only checked."""
    set_threads(1)
    monkeypatch.setattr(importlib.import_module("nq.cli.bench"), "run_command", lambda _: None)
    for line in re.split(r"\n|&&", "".join(find_code_blocks(page, language)).replace("\\\n", "")):
        match shlex.split(line.replace(".venv/bin/", ""), comments=True):
            case ["nq", *arguments]:
                main(arguments)
            case ["pip", "install", *_, target]:
                assert set(re.fullmatch(r"\.\[(.*)]", target)[1].split(",")) <= EXTRAS.keys()
            case ["python", script, *arguments] | [script, *arguments] if "/" in script:
                if "argparse" in (ROOT / script).read_text("utf-8"):
                    pytest.importorskip("llama_cpp")
                    assert run_python("-c", PARSE_ARGUMENTS_SCRIPT, script, *arguments) == "parsed"
            case [program, *_]:
                assert program in DEVELOPMENT_TOOLS, line


def test_readme_example_runs_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = find_code_blocks(ROOT / "README.md", "python")
    exec(example, {})
    Path("layer.gguf").write_bytes(b"stale")
    exec(example, {})
    assert Path("layer.gguf").read_bytes().startswith(b"GGUF")


def test_ci_runs_the_readme_test_command():
    (command,) = [
        block for block in find_code_blocks(ROOT / "README.md", "sh") if "pytest" in block
    ]
    assert command.strip() in (ROOT / ".ci/run").read_text("utf-8")


def test_every_code_block_has_tested_language():
    tags = {tag for page in PAGES for tag, _ in CODE_BLOCK.findall(page.read_text("utf-8"))}
    assert tags <= {"python", "py", "sh", "text"}


def strip_code_blocks(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", strip_code_blocks(page)):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", strip_code_blocks(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
