"""A feature whose extra is missing reports the install command, and other features work."""

import sys
import tomllib
from pathlib import Path

import pytest

import nq
from nq import models
from nq.cli.main import main
from nq.core import devices
from tests.models.tiny_models import (
    build_checkpoint,
    generate_text,
    save_checkpoint,
    save_gguf_model,
    train_sentencepiece_model,
    write_checkpoint,
)
from tests.support import ROOT, generate_normal, run_script

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
MODEL_PACKAGES = [requirement.partition(">")[0] for requirement in EXTRAS["models"]]
TEXTS = [generate_text(100)]


def format_missing_message(package, extra):
    return f'{package} is not installed: in nq\'s source directory, run pip install ".[{extra}]"'


@pytest.fixture
def package_hider(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_gguf_model("in.gguf")
    Path("text").write_text(TEXTS[0], "utf-8")
    write_checkpoint(tmp_path / "llama2", *build_checkpoint(), train_sentencepiece_model())

    def hide_package(package):
        importers = ["nq.models.calibration.pipeline"] * (package == "threadpoolctl")
        for name in list(sys.modules):
            if name.partition(".")[0] == package or name in importers:
                monkeypatch.delitem(sys.modules, name)
        monkeypatch.setattr(sys, "meta_path", [BlockingFinder(package), *sys.meta_path])

    return hide_package


class BlockingFinder:
    """An import finder that makes `package` appear uninstalled."""

    def __init__(self, package):
        self.package = package

    def find_spec(self, name, *_):
        if name == self.package:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@pytest.mark.parametrize(
    ("package", "command"),
    [
        ("huggingface_hub", "quantize owner/name -o out.gguf"),
        ("huggingface_hub", "inspect owner/name"),
        ("sentencepiece", "quantize llama2 -o out.gguf"),
        ("tokenizers", "quantize in.gguf --calibration text -o out.gguf"),
        ("tokenizers", "imatrix in.gguf --calibration text -o out.gguf"),
        ("tokenizers", "eval in.gguf --text text"),
        ("tokenizers", "run in.gguf hello"),
        ("jinja2", "run in.gguf hello"),
        ("jinja2", "quantize in.gguf --effort best -o out.gguf"),
        ("threadpoolctl", "quantize in.gguf --bpw 6 -o out.gguf"),
    ],
)
def test_command_error_names_models_extra(package, command, package_hider, capsys):
    package_hider(package)
    with pytest.raises(SystemExit, match="1"):
        main(command.split())
    assert capsys.readouterr().err == f"nq: {format_missing_message(package, 'models')}\n"


@pytest.mark.parametrize(
    ("package", "extra", "call"),
    [
        ("huggingface_hub", "models", lambda: models.open_model("owner/name")),
        ("tokenizers", "models", lambda: models.collect_imatrix("in.gguf", TEXTS)),
        (
            "numba_cuda",
            "cuda",
            lambda: nq.quantize(generate_normal(1, 32), "q8_0").to_device("cuda"),
        ),
    ],
)
def test_function_error_names_missing_extra(package, extra, call, package_hider):
    package_hider(package)
    devices.get_cuda_backend.cache_clear()
    with pytest.raises(ModuleNotFoundError) as error:
        call()
    assert str(error.value) == format_missing_message(package, extra)


def test_base_install_quantizes_and_inspects_checkpoint(tmp_path):
    save_checkpoint(tmp_path / "model")
    script = f"""
        import sys
        sys.modules |= dict.fromkeys({MODEL_PACKAGES} + ["numba_cuda", "safetensors", "scipy"])
        from nq.cli.main import main
        main("quantize model --type q8_0 -o out.gguf".split())
        main("inspect out.gguf".split())
    """
    assert "blk.1.ffn_down.weight" in run_script(script, cwd=tmp_path)
