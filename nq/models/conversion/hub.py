"""Downloads checkpoints from the Hugging Face hub, validating the config before the weights."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nq.core.optional_dependencies import require_extra
from nq.io.reading import FileFormatError, escape_control_characters
from nq.io.safetensors import DTYPES
from nq.io.weights import Weights
from nq.models.conversion.checkpoint import Checkpoint
from nq.models.conversion.weight_files import check_no_adapter_files

FILE_SUFFIXES = ".gguf", ".safetensors", ".uqff", ".json", ".dat", ".cimatrix"
METADATA_FILES = [
    "config.json", "generation_config.json", "adapter_config.json", "tokenizer*",
    "added_tokens.json", "special_tokens_map.json", "*chat_template*",
]  # fmt: skip
LEGACY_TOKENIZER_FILES = ["vocab.json", "merges.txt"]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
MAX_TIMEOUT_SECONDS = 86400  # the hub's HTTP client overflows on a timeout of 25 days or more


def is_hub_name(model: object) -> bool:
    """Whether `model` is `owner/name`, is not a local path, and has no model file's suffix."""
    if not isinstance(model, str) or model.lower().endswith(FILE_SUFFIXES):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not os.path.exists(model)


def fetch_checkpoint(name: str, pre_tokenizer: str | None = None) -> Weights:
    """Download the repository `name` into the hub's cache, and open it as converted weights."""
    checkpoint = _fetch_metadata_files(name, pre_tokenizer)
    if checkpoint.config.quantization:  # reject unsupported dtypes from the headers alone
        _convert_headers(name, checkpoint)
    with _open_hub(name) as hub:
        hub.snapshot_download(name, revision=checkpoint.directory.name, allow_patterns=WEIGHT_FILES)
    return checkpoint.load_weights()


def fetch_checkpoint_headers(name: str, pre_tokenizer: str | None = None) -> Weights:
    """Open `name` for its tensor names, shapes and types only. Uncached weights read as zeros."""
    return _convert_headers(name, _fetch_metadata_files(name, pre_tokenizer))


def _convert_headers(name: str, checkpoint: Checkpoint) -> Weights:
    import ml_dtypes  # noqa: F401 (registers its dtype names with NumPy)

    with suppress(FileFormatError):
        return checkpoint.load_weights()
    with _open_hub(name) as hub:
        files = hub.get_safetensors_metadata(
            name, revision=checkpoint.directory.name
        ).files_metadata
        zeros = {
            key: np.broadcast_to(np.zeros((), DTYPES.get(tensor.dtype, "uint8")), tensor.shape)
            for file in files.values()
            for key, tensor in file.tensors.items()
        }
    return checkpoint.convert(zeros)


def _fetch_metadata_files(name: str, pre_tokenizer: str | None) -> Checkpoint:
    """Download and validate the config and tokenizer files, without any weights."""
    with _open_hub(name) as hub:
        directory = Path(hub.snapshot_download(name, allow_patterns=METADATA_FILES))
        if not (directory / "tokenizer.json").is_file():
            hub.snapshot_download(
                name, revision=directory.name, allow_patterns=LEGACY_TOKENIZER_FILES
            )
    check_no_adapter_files(directory)
    if not (directory / "config.json").is_file():
        raise ValueError(f"{name} has no config.json; download a model file and pass its path")
    return Checkpoint(directory, pre_tokenizer)


@contextmanager
def _open_hub(name: str) -> Iterator[Any]:
    """Yield `huggingface_hub`, and re-raise its errors as an OSError that names `name`."""
    with require_extra("models"):
        import huggingface_hub.constants

    constants = huggingface_hub.constants
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        yield huggingface_hub
    except Exception as error:  # the library also raises its HTTP client's exception types
        reason = escape_control_characters(" ".join(str(error).split()))
        raise OSError(
            f"{name} is not a local path, and downloading it from the hub failed: {reason}"
        ) from error
