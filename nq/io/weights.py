"""`Weights`: the mapping from names to a model's tensors that `load` returns."""

from __future__ import annotations

import bisect
import copy
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nq.arrays.dequantization import dequantize
from nq.arrays.qarray import QArray
from nq.io.mapping import MappedFile
from nq.io.tensors import Metadata, TensorSource


class _NameIndex:
    """Finds the names in a scope by binary search, rather than by a scan of all names."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @cached_property
    def _sorted_names(self) -> list[tuple[str, int]]:
        return sorted((name, index) for index, name in enumerate(self._names))

    def find_names(self, prefix: str) -> Collection[str]:
        """The names that start with `prefix`, which is empty or ends in a dot, in stored order."""
        if not prefix:
            return self._names
        bounds = prefix, f"{prefix[:-1]}/"  # the slash follows the dot in Unicode
        start, stop = (bisect.bisect_left(self._sorted_names, (bound,)) for bound in bounds)
        return [name for name, _ in sorted(self._sorted_names[start:stop], key=lambda x: x[1])]


class Weights(Mapping[str, np.ndarray | QArray]):
    """A read-only mapping from names to tensors, which are read from their file on first use.

    A value is a NumPy array, or a `QArray` if it is quantized. `metadata` is a dict of the file's
    keys and values.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # comparing tensors would read them all

    def __init__(
        self,
        sources: Mapping[str, TensorSource],
        metadata: Metadata,
        cache: Any = None,
        files: Iterable[MappedFile] = (),
    ) -> None:
        """`cache` is the mapping that stores opened tensors. `files` are those `sources` read."""
        self._sources, self.metadata, self._prefix = sources, metadata, ""
        self._cache: dict[str, np.ndarray | QArray] = {} if cache is None else cache
        self._name_index = _NameIndex(sources)
        self.files = frozenset(files)

    def scope(self, *parts: str | int) -> Weights:
        """Return the tensors under the dotted prefix `parts`, with it removed from their names."""
        view = copy.copy(self)
        view._prefix += "".join(f"{part}." for part in parts)
        return view

    def get_sources(self) -> dict[str, TensorSource]:
        """Return each tensor's `TensorSource`: its type, its shape and a reader of its rows."""
        return {name: self._sources[self._prefix + name] for name in self}

    def tensor(
        self, name: str, shape: Sequence[int] | int | None = None, dense: bool = False
    ) -> Any:
        """Return tensor `name`, checked against any `shape`, and dequantized if `dense`."""
        tensor = self[name]
        if shape is not None and tensor.shape != (expected := tuple(np.atleast_1d(shape).tolist())):
            raise ValueError(f"{self._prefix + name!r} has shape {tensor.shape}, not {expected}")
        return dequantize(tensor) if dense and isinstance(tensor, QArray) else tensor

    def __getitem__(self, name: str) -> np.ndarray | QArray:
        full_name = f"{self._prefix}{name}"
        if full_name not in self._sources:
            matches = difflib.get_close_matches(full_name, self._sources, 1)
            raise KeyError(
                f"no tensor is named {full_name!r}"
                + "".join(f"; the nearest is {match!r}" for match in matches)
            )
        if (tensor := self._cache.get(full_name)) is None:
            tensor = self._cache.setdefault(full_name, self._sources[full_name].open())
        return tensor

    def __contains__(self, name: object) -> bool:
        return f"{self._prefix}{name}" in self._sources

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def __iter__(self) -> Iterator[str]:
        return (name[len(self._prefix) :] for name in self._name_index.find_names(self._prefix))

    def __len__(self) -> int:
        return len(self._name_index.find_names(self._prefix))

    def __repr__(self) -> str:
        return f"Weights({len(self)} tensors{f' under {self._prefix[:-1]!r}' * bool(self._prefix)})"
