"""Compiling with Numba, through a disk cache that is invalidated by any kernel source file.

Numba's own cache checks only the defining file, and cannot identify a closure in a new process.
Here each kernel is one checksummed file, named by a hash of its parameters and replaced atomically.
The entries of one build (sources, tool versions and processor) share a directory, whose
modification time records its last use.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import re
import secrets
import sys
import time
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from nq.kernels.startup import guard_preparation

KERNEL_PACKAGES = {  # the sources that a device's kernels are compiled from
    "cpu": ("blocks", "kernels", "cpu", "bench"),
    "cuda": ("blocks", "kernels", "cuda"),
}
BUILD_RETENTION_SECONDS = 30 * 86400  # since any process last read or wrote one of its entries
TEMPORARY_RETENTION_SECONDS = 86400
BUILD_NAME = re.compile(r"[0-9a-f]{16}")
ENTRY_NAME = re.compile(r".+_[0-9a-f]{16}(?P<temporary>\.[0-9a-f]{12})?")


def build_once[Result](build: Callable[..., Result]) -> Callable[..., Result]:
    """Memoize `build` like `functools.cache`, and run it under `guard_preparation`."""
    cached_build = cache(build)

    @cache
    @wraps(build)
    def build_with_lock(*parameters: Any) -> Result:
        with guard_preparation():
            return cached_build(*parameters)

    return build_with_lock


def get_host_processor() -> tuple[str, str, str]:
    """Return the target triple, processor name and features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


def get_cache_directory() -> Path:
    try:
        directory = os.environ.get("NQ_CACHE_DIR") or platformdirs.user_cache_dir("nq")
        return Path(directory).expanduser()
    except RuntimeError:  # no home directory; every access under os.devnull fails, as a miss
        return Path(os.devnull)


@cache
def _hash_environment(device: str) -> str:
    """Return the name of the build directory for `device`'s sources, tools and processor."""
    root = Path(__file__).parents[1]
    sources = sorted(
        path for name in KERNEL_PACKAGES[device] for path in (root / name).glob("*.py")
    )
    versions = sys.version, numba.__version__, llvmlite.__version__, get_host_processor()
    settings = numba.config.BOUNDSCHECK, numba.config.OPT
    contents = repr((versions, settings)).encode() + b"".join(map(Path.read_bytes, sources))
    return hashlib.sha256(contents).hexdigest()[:16]


def get_cache_path(name: str, parameters: tuple[Any, ...], device: str = "cpu") -> Path:
    description = repr([getattr(item, "fingerprint", item) for item in parameters])
    digest = hashlib.sha256(description.encode()).hexdigest()[:16]
    return get_cache_directory() / _hash_environment(device) / f"{name}_{digest}"


def read_entry(path: Path) -> bytes | None:
    """Return the payload, or None if it is missing or corrupt. Marks its build as used."""
    with contextlib.suppress(OSError):
        os.utime(path.parent)
    return _read_payload(path)


def _read_payload(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        if hashlib.sha256(contents[32:]).digest() == contents[:32]:
            return contents[32:]
    return None


def write_entry(path: Path, payload: bytes) -> None:
    """Store `payload` atomically, with its checksum. Does nothing if `path` is not writable."""
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(6)}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        _prune_cache(path.parents[1])


@cache
def _prune_cache(cache_directory: Path) -> None:
    """Prune every build. Runs once per process, after a compilation, so never in a warm start."""
    for directory in cache_directory.iterdir():
        with contextlib.suppress(OSError):  # another user's, or pruned by another process
            if BUILD_NAME.fullmatch(directory.name) and not directory.is_symlink():
                _prune_build(directory)


def _prune_build(directory: Path) -> None:
    """Delete abandoned temporary files, and the entries too if the build is no longer used.

    NQ_CACHE_DIR may hold other files, so an entry is recognized by its name and its checksum.
    """
    now = time.time()
    is_expired = now - directory.stat().st_mtime > BUILD_RETENTION_SECONDS
    removed_count = 0
    for path in directory.iterdir():
        if not (match := ENTRY_NAME.fullmatch(path.name)):
            continue
        if match["temporary"]:
            is_obsolete = now - path.stat().st_mtime > TEMPORARY_RETENTION_SECONDS
        else:
            is_obsolete = is_expired and path.is_file() and _read_payload(path) is not None
        if is_obsolete:
            path.unlink()
            removed_count += 1
    if is_expired and removed_count:
        directory.rmdir()  # fails if other files remain


class _KernelFileCache(caching.NullCache):
    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        payload = read_entry(self._path)
        if payload is None:
            return None
        rtsys.initialize(context)  # enough for cached code, and far faster than context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        write_entry(self._path, serialize.dumps(result._reduce()))


def compile_cached(
    function: Callable[..., Any], signature: Any, parameters: tuple[Any, ...] = (), **options: Any
) -> CompileResult:
    """Compile `function` for `signature`, or load it from the disk cache.

    `parameters` is the cache key, so it must include everything that the closure depends on.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError("nq's kernels cannot run without compilation: unset NUMBA_DISABLE_JIT")
    path = get_cache_path(function.__name__, parameters)
    # Kernels cached by different processes must not share symbols.
    function.__qualname__ = path.name
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    dispatcher._cache = _KernelFileCache(path)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature.args]
