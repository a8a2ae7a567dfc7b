"""The program that renders one chat template, as transformers does, within limits.

It reads a JSON request from stdin and writes a JSON reply. It imports nothing of nq, so that it
starts quickly.
"""

from __future__ import annotations

import datetime
import faulthandler
import json
import os
import re
import sys
import threading
import time
import tracemalloc
from typing import Any, NoReturn

MEMORY_STATUS = 3  # the exit status when the template exceeds its memory limit


def raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def dump_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """transformers' `tojson` filter. Jinja's built-in one escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def monitor_memory(max_bytes: int) -> None:
    """Start a thread that exits the process once its traced allocations exceed `max_bytes`."""

    def poll_usage() -> None:
        while tracemalloc.get_traced_memory()[1] <= max_bytes:
            time.sleep(0.002)
        os._exit(MEMORY_STATUS)

    tracemalloc.start()
    threading.Thread(target=poll_usage, daemon=True).start()


def limit_address_space(max_bytes: int) -> None:
    """Set RLIMIT_AS so that one oversized allocation fails too. Only Linux enforces it."""
    if sys.platform == "linux":
        import resource

        limits = [*resource.getrlimit(resource.RLIMIT_AS), max_bytes + (512 << 20)]
        resource.setrlimit(resource.RLIMIT_AS, (min(n for n in limits if n >= 0),) * 2)


def render_request(request: dict[str, Any]) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = dump_json
    now = datetime.datetime.fromisoformat(request["now"])
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda format: now.strftime(format)
    limit_address_space(request["max_bytes"])
    faulthandler.dump_traceback_later(request["timeout"], exit=True)  # works without the GIL
    # `generation` tags only mark the assistant's tokens for training, so `with` can replace them.
    source = re.sub(r"\{%([-+]?\s*(end)?)generation", r"{%\1with", request["template"])
    template = environment.from_string(source)
    monitor_memory(request["max_bytes"])  # after compilation, which tracemalloc slows greatly
    text = template.render(request["variables"])
    if len(text) > request["max_length"]:
        raise ValueError(
            f"it renders {len(text):,} characters; the limit is {request['max_length']:,}"
        )
    return text


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    try:
        reply = {"text": render_request(request)}
    except MemoryError:
        sys.exit(MEMORY_STATUS)
    except Exception as error:  # a template can raise anything
        reply = {"error": str(error)[:1000]}
    print(json.dumps(reply))


if __name__ == "__main__":
    main()
