"""The kernel disk cache across processes: reuse, invalidation, corruption and missing access."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from tests.support import ROOT, run_script

SCRIPT = """
    import numpy as np, nq
    from numba.core import event
    with event.install_recorder("numba:compile") as compilations:
        x = np.full((1, 32), 2, np.float32)
        w = nq.quantize(x, "q8_0", nq.Imatrix(32).update(x))
        y = (x @ w.T)[0, 0], nq.dequantize(w)[0, 0]
    print("compiled" if compilations.buffer else "cached", *map(round, y))
"""
ONE_KERNEL_SCRIPT = """
    import nq
    print(nq.Imatrix(1).update([2.0]).sums[0])
"""


@pytest.fixture(scope="module")
def warm_install(tmp_path_factory):
    """A copy of the package, and the cache that two concurrent processes filled from it."""
    install_directory = tmp_path_factory.mktemp("warm")
    shutil.copytree(ROOT / "nq", install_directory / "nq")
    with ThreadPoolExecutor(2) as pool:
        assert [
            output.split()[1:] for output in pool.map(run_kernels, [install_directory] * 2)
        ] == [["128", "2"]] * 2
    return install_directory


@pytest.fixture
def install_directory(warm_install, tmp_path):
    return shutil.copytree(warm_install, tmp_path / "copy")


def run_kernels(install_directory):
    return run_script(SCRIPT, cwd=install_directory, NQ_CACHE_DIR=install_directory / "cache")


def test_second_process_compiles_nothing(install_directory):
    assert run_kernels(install_directory) == "cached 128 2"


def test_editing_an_imported_source_file_invalidates_the_cache(install_directory):
    source_path = install_directory / "nq/kernels/decode.py"
    source_path.write_text(
        source_path.read_text().replace("return level * scale", "return 3 * level * scale")
    )
    assert run_kernels(install_directory) == "compiled 128 6"


def test_corrupt_entries_are_replaced(install_directory):
    corruptions = [
        lambda data: data[:-9],
        lambda data: b"",
        lambda data: bytes(len(data)),
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    ]
    for entry, corrupt in zip(
        sorted((install_directory / "cache").glob("*/*")), cycle(corruptions)
    ):
        entry.write_bytes(corrupt(entry.read_bytes()))
    assert run_kernels(install_directory) == "compiled 128 2"
    assert run_kernels(install_directory) == "cached 128 2"


@pytest.mark.skipif(sys.platform == "win32", reason="mode bits do not protect Windows directories")
def test_read_only_install_loads_cached_kernels_and_compiles_missing_ones(install_directory):
    privilege_prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    if privilege_prefix and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")
    next((install_directory / "cache").glob("*/sum_squares*")).unlink()
    for path in (paths := [install_directory, *install_directory.rglob("*")]):
        path.chmod(0o555)
    command = [*privilege_prefix, sys.executable, "-c", textwrap.dedent(SCRIPT)]
    environment = os.environ | {"NQ_CACHE_DIR": str(install_directory / "cache")}
    process = subprocess.run(
        command, cwd=install_directory, env=environment, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("compiled 128 2\n", "")
    assert {install_directory, *install_directory.rglob("*")} == set(paths)
    for path in paths:
        path.chmod(0o755)


def test_kernels_run_when_cache_directory_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    assert run_script(ONE_KERNEL_SCRIPT, NQ_CACHE_DIR=tmp_path / "file" / "cache") == "4.0"


@pytest.mark.skipif(sys.platform == "win32", reason="every user has a home")
def test_kernels_run_without_a_home_directory(tmp_path):
    remove_home_script = """
    import os, pwd
    del os.environ["HOME"]
    pwd.getpwuid = {}.__getitem__
    """
    empty_variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NQ_CACHE_DIR"], "")
    assert (
        run_script(
            remove_home_script + ONE_KERNEL_SCRIPT, cwd=tmp_path, PYTHONPATH=ROOT, **empty_variables
        )
        == "4.0"
    )
    assert not any(tmp_path.iterdir())


def test_numba_disable_jit_is_named_in_the_error():
    with pytest.raises(AssertionError, match=r"RuntimeError: .* NUMBA_DISABLE_JIT"):
        run_script(ONE_KERNEL_SCRIPT, NUMBA_DISABLE_JIT=1)
