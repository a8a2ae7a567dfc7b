"""Memory-mapped files: which are in use, and whether they changed on disk after mapping."""

from __future__ import annotations

import errno
import mmap
import os
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

# By default each mapping keeps a file descriptor open, and a model may have more shards than the
# limit on open files allows. Windows has no such limit.
_HAS_TRACKFD = sys.platform != "win32" and sys.version_info >= (3, 13)
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if _HAS_TRACKFD else {}


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file, with the file's status at the time of mapping."""

    path: Path
    status: os.stat_result
    holds_weights = False
    is_zeroed = False  # replaced by anonymous pages, after a read from the truncated file

    @classmethod
    def from_file(cls, file: BinaryIO, status: os.stat_result) -> Self:
        mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ, **_MMAP_OPTIONS)
        mapping.path, mapping.status = Path(os.path.realpath(file.name)), status
        _mapped_files.add(mapping)
        return mapping

    def is_modified(self) -> bool:
        """Whether the file was written in place; deleting or replacing it changes no mapping."""
        if self.is_zeroed:
            return True
        with suppress(OSError):
            if os.path.samestat(current := self.path.stat(), self.status):
                is_resized = current.st_size != self.status.st_size
                return is_resized or current.st_mtime_ns != self.status.st_mtime_ns
        # `path` no longer names the file, but it may have been renamed or have another hard link.
        return sys.platform != "win32" and not self._is_last_page_readable()

    def _is_last_page_readable(self) -> bool:
        """Probe for truncation: a system call returns EFAULT where a read would raise SIGBUS."""
        read_descriptor, write_descriptor = os.pipe()
        try:
            os.write(write_descriptor, memoryview(self)[-1:])
        except OSError as error:
            return error.errno != errno.EFAULT
        finally:
            os.close(read_descriptor)
            os.close(write_descriptor)
        return True


_mapped_files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
_opaque_views: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def get_mapped_files() -> list[MappedFile]:
    return list(_mapped_files)


def is_in_use(path: Path) -> bool:
    """Whether weights that are still alive were loaded from this file, under any name."""
    status = path.stat()
    return any(
        file.holds_weights and os.path.samestat(status, file.status) for file in get_mapped_files()
    )


def register_view(view: object, data: memoryview) -> None:
    """Let `find_mapped_files` find the file behind `view`, which does not expose its `data`."""
    if isinstance(data.obj, MappedFile):
        _opaque_views[view] = weakref.ref(data.obj)


def find_mapped_files(buffers: Iterable[Any]) -> frozenset[MappedFile]:
    """The files that back any of `buffers`, which may be views of views. Others are ignored."""
    files = set()
    for buffer in buffers:
        while isinstance(buffer, np.ndarray | memoryview):
            buffer = buffer.obj if isinstance(buffer, memoryview) else buffer.base
        if isinstance(buffer, Hashable) and buffer in _opaque_views:
            buffer = _opaque_views[buffer]()
        if isinstance(buffer, MappedFile):
            files.add(buffer)
    return frozenset(files)


def release_pages_after_each[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and release the resident pages of all mapped files after each iteration.

    A pass over a whole model then keeps only one item's weights resident. The data stays valid:
    a released page is read again on its next access.
    """
    for item in items:
        yield item
        if sys.platform != "win32":  # Windows has no madvise
            for file in get_mapped_files():
                file.madvise(mmap.MADV_DONTNEED)
