"""The default thread count, which respects the CPU quota of a Linux control group (cgroup)."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numba

from nq.blocks.arithmetic import divide_up

PROCESS_DIRECTORY = Path("/proc/self")
# By file system type: the files that hold a quota and its period, in microseconds.
QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def get_default_thread_count() -> int:
    """Return NUMBA_NUM_THREADS if it is set, or else the core count within every CPU quota."""
    configured, core_count = numba.config.NUMBA_NUM_THREADS, numba.config.NUMBA_DEFAULT_NUM_THREADS
    if "NUMBA_NUM_THREADS" in os.environ or configured != core_count:
        return configured
    return min([core_count, *read_cpu_quotas()])


def read_cpu_quotas() -> Iterator[int]:
    """Yield the quotas of the process's cgroup and of its ancestors, rounded up to whole cores."""
    with suppress(OSError):  # no /proc
        for file_system, directory in _find_cgroup_directories():
            with suppress(OSError, ValueError):  # no CPU controller here, or a quota of "max"
                text = " ".join((directory / name).read_text() for name in QUOTA_FILES[file_system])
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:  # cgroup v1 writes -1 for no quota
                    yield divide_up(quota, period)


def _find_cgroup_directories() -> Iterator[tuple[str, Path]]:
    """Yield (file system type, directory) of the process's cgroups and their visible ancestors."""
    cgroups = {}
    for line in _read_process_file("cgroup"):
        if match := re.fullmatch(r"\d+:(|(?:[^:]*,)?cpu(?:,[^:]*)?):(.*)", line):
            cgroups["cgroup" if match[1] else "cgroup2"] = PurePosixPath(match[2])
    for line in _read_process_file("mountinfo"):
        match = re.match(r"(?:\S+ ){3}(\S+) (\S+) .*? - (\S+)", line)
        if not match or match[3] not in cgroups:
            continue
        root, mount_point = map(_unescape_mount_field, match.group(1, 2))
        # A container may mount a subtree of the hierarchy, whose root is then not "/".
        cgroup = cgroups[match[3]]
        for ancestor in (cgroup, *cgroup.parents):
            if ancestor.is_relative_to(root):
                yield match[3], Path(mount_point, ancestor.relative_to(root))


def _read_process_file(name: str) -> list[str]:
    return os.fsdecode((PROCESS_DIRECTORY / name).read_bytes()).split("\n")


def _unescape_mount_field(field: str) -> str:
    """Decode the octal escapes with which mountinfo writes whitespace and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
