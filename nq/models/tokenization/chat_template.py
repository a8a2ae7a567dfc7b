"""Renders a model's Jinja chat template as transformers does, in a resource-limited subprocess."""

from __future__ import annotations

import datetime
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from nq.core.optional_dependencies import require_extra
from nq.io.reading import FileFormatError
from nq.models.tokenization import template_worker
from nq.models.tokenization.tokenizer import Tokenizer

TIMEOUT = 10  # seconds
MAX_BYTES = 256 << 20
MAX_ADDED_LENGTH = 1 << 20  # output characters allowed beyond four times the variables' length


def render_chat_prompt(
    template: str, tokenizer: Tokenizer, message: str, now: datetime.datetime | None = None
) -> str:
    """Render the user's `message` and the generation prompt. `now` is for `strftime_now`."""
    variables: dict[str, Any] = {
        "messages": [{"role": "user", "content": message}],
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
    }
    for role, token in tokenizer.special_token_ids.items():
        variables[f"{role}_token"] = tokenizer.pieces[token]
    return render_template(template, variables, now)


def bind_variables(template: str, values: Mapping[str, str]) -> str:
    """Prepend a `set` statement to `template` for each of `values` that it refers to."""
    names = sorted(values.keys() & re.findall(r"\w+", template))
    literals = (json.dumps(values[name], ensure_ascii=False) for name in names)
    return "".join(map("{{% set {} = {} %}}\n".format, names, literals)) + template


def render_template(
    template: str, variables: Mapping[str, Any], now: datetime.datetime | None = None
) -> str:
    """Render `template` in a subprocess, raising FileFormatError if it fails or exceeds a limit.

    A template is an untrusted program, and Jinja's sandbox limits neither time nor memory.
    """
    with require_extra("models"):
        import jinja2  # noqa: F401 (the worker imports it)

    if not isinstance(template, str):
        raise FileFormatError("the model's chat template is not a string")
    if "strftime_now" not in template:
        now = datetime.datetime.min  # a constant, so that the reply is cached
    request = {
        "template": template,
        "variables": variables,
        "now": (now or datetime.datetime.now()).isoformat(),
        "path": [os.fspath(entry) for entry in sys.path],
        "timeout": TIMEOUT,
        "max_bytes": MAX_BYTES,
        "max_length": MAX_ADDED_LENGTH + 4 * len(str(variables)),
    }
    return _run_worker(json.dumps(request))


@lru_cache(maxsize=8)
def _run_worker(request: str) -> str:
    command = sys.executable, "-P", "-S", template_worker.__file__
    process = subprocess.run(command, input=request.encode(), capture_output=True, check=False)
    if process.returncode == template_worker.MEMORY_STATUS:
        cause = f"it needs more than {MAX_BYTES >> 20} MiB of memory"
    elif process.returncode and b"Timeout (" in process.stderr:
        cause = f"it did not finish in {TIMEOUT} seconds"
    elif process.returncode:
        cause = f"status {process.returncode}, {process.stderr[-200:].decode(errors='replace')}"
    elif (cause := (reply := json.loads(process.stdout)).get("error")) is None:
        return reply["text"]
    raise FileFormatError(f"the model's chat template failed, but raw text needs none: {cause}")
