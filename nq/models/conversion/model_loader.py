"""`open_model`: presents a file, a checkpoint or a hub repository as GGUF tensors and metadata."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from nq.io.loading import load
from nq.io.paths import as_path
from nq.io.weights import Weights
from nq.models.conversion.checkpoint import Checkpoint
from nq.models.conversion.config import is_supported, read_settings
from nq.models.conversion.hub import fetch_checkpoint, is_hub_name
from nq.models.conversion.weight_files import check_no_adapter_files, check_not_adapter

ModelSource = str | os.PathLike[str] | Weights
CHECKPOINT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def open_model(model: ModelSource, *, pre_tokenizer: str | None = None) -> Weights:
    """Open a GGUF or safetensors file, a Hugging Face checkpoint directory, or a hub `owner/name`.

    A checkpoint gets GGUF's tensor names and metadata keys, and its tensors are converted when
    they are read. `pre_tokenizer` is llama.cpp's name for the checkpoint's BPE pre-tokenizer, for
    one that nq does not recognize. A `Weights` is returned unchanged.
    """
    if is_hub_name(model):
        return fetch_checkpoint(str(model), pre_tokenizer)
    if not isinstance(model, Weights):
        if not (path := as_path(model)).exists():
            message = "No such file or directory, and not a hub name such as owner/name"
            raise FileNotFoundError(errno.ENOENT, message, os.fspath(model))
        directory = _find_checkpoint_directory(path)
        if directory and CHECKPOINT_FILE.fullmatch(path.name) and path.is_file():
            return Checkpoint(directory, pre_tokenizer).load_weights(path)
        check_no_adapter_files(directory or path)
        if directory:
            return Checkpoint(directory, pre_tokenizer).load_weights()
        model = load(path)
    check_not_adapter(model)
    if pre_tokenizer is not None:
        raise ValueError("a pre-tokenizer can be named only for a checkpoint that is converted")
    return model


def _find_checkpoint_directory(path: Path) -> Path | None:
    """Return the checkpoint directory that `path` is, or whose config or weights it names."""
    if (path / "config.json").is_file():
        return path
    if path.name == "config.json":
        return path.parent
    if CHECKPOINT_FILE.fullmatch(path.name):
        return path.parent if is_supported(read_settings(path.with_name("config.json"))) else None
    return None
