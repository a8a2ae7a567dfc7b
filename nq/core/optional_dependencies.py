"""Import errors that name the missing package and the extra of nq that installs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nq.kernels.startup import defer_signals


def make_missing_extra_error(module: str | None, extra: str) -> ModuleNotFoundError:
    """The suggested command installs from a path, because `nq` on PyPI is an unrelated project."""
    hint = f'in nq\'s source directory, run pip install ".[{extra}]"'
    return ModuleNotFoundError(f"{module} is not installed: {hint}", name=module)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap the import of a package that `extra` installs, to explain a `ModuleNotFoundError`."""
    try:
        with defer_signals():  # an interrupted extension module may not import a second time
            yield
    except ModuleNotFoundError as error:
        raise make_missing_extra_error(error.name, extra) from None
