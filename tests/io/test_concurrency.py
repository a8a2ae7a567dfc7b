"""Sources that change during a write, concurrent writers, and files of killed processes."""

import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import nq
from nq import models
from nq.io import locking
from nq.io.writing import FileContents, write_file
from tests.models.tiny_models import generate_text, save_checkpoint
from tests.support import ROOT, generate_normal, generate_random_qarray, run_script

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="mapped files cannot be changed")


def save_source(directory, layout, seed=0):
    """Returns the path to open, and the file that holds the last tensor."""
    directory.mkdir(exist_ok=True)
    tensors = {
        f"blk.{index}.ffn_up.weight": generate_normal(64, 256, seed=seed) for index in range(4)
    }
    if layout != "shards":
        nq.save(path := directory / f"model.{layout}", tensors)
        return path, path
    for number, (name, tensor) in enumerate(tensors.items(), 1):
        nq.save(path := directory / "shard.safetensors", {name: tensor})
        path = path.rename(directory / f"model-{number:05}-of-00004.safetensors")
    return directory, path


def rewrite_in_place(path, contents):
    modified_ns = path.stat().st_mtime_ns + 10**9  # past any timestamp granularity
    path.write_bytes(contents)
    os.utime(path, ns=(modified_ns, modified_ns))


@posix_only
@pytest.mark.parametrize("layout", ["gguf", "safetensors", "shards"])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_source_modified_during_run_raises_and_leaves_no_file(layout, is_truncated, tmp_path):
    source, last_file = save_source(tmp_path / "source", layout)
    other_contents = save_source(tmp_path / "other", layout, seed=1)[1].read_bytes()
    (output_directory := tmp_path / "output").mkdir()

    def modify_source(completed, total):
        rewrite_in_place(last_file, b"" if is_truncated else other_contents)

    with pytest.raises(nq.FileFormatError, match=f"{last_file.name} was modified"):
        models.quantize_model(source, output_directory / "out.gguf", "f16", progress=modify_source)
    assert not os.listdir(output_directory)


@posix_only
def test_checkpoint_truncated_during_calibration_raises(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint")

    def truncate_source(completed, total):
        os.truncate(checkpoint / "model.safetensors", 100)

    with pytest.raises(nq.FileFormatError, match=r"model\.safetensors was modified"):
        models.quantize_model(
            checkpoint,
            tmp_path / "out.gguf",
            calibration=[generate_text(900)],
            calibration_progress=truncate_source,
        )
    assert os.listdir(tmp_path) == ["checkpoint"]


@posix_only
def test_source_modified_before_write_is_detected(tmp_path):
    source, output = tmp_path / "source.gguf", tmp_path / "out.gguf"
    nq.save(
        source,
        {
            "dense": generate_normal(8, 32),
            "blocks": generate_random_qarray(nq.formats["q8_0"], 8, 32),
        },
    )
    weights = nq.load(source)
    plan, tensors = models.plan_model(weights, "q8_0"), dict(weights)
    rewrite_in_place(source, b"")
    for write in (
        lambda: plan.write(output),
        lambda: nq.save(output, weights),
        lambda: nq.save(output, {"view": tensors["dense"][2:].T}),
        lambda: nq.save(output, {"blocks": tensors["blocks"]}),
    ):
        with pytest.raises(nq.FileFormatError, match=r"source\.gguf was modified"):
            write()
    assert os.listdir(tmp_path) == ["source.gguf"]
    nq.save(output, {"unrelated": generate_random_qarray(nq.formats["q8_0"], 8, 32)})


@posix_only
def test_replaced_source_gives_output_of_first_model(tmp_path):
    source, other = (save_source(tmp_path / f"{seed}", "gguf", seed)[0] for seed in (0, 1))
    expected = nq.load(source)["blk.3.ffn_up.weight"].copy()
    plan = models.plan_model(source, "f32")
    other.replace(source)
    plan.write(tmp_path / "out.gguf")
    np.testing.assert_array_equal(nq.load(tmp_path / "out.gguf")["blk.3.ffn_up.weight"], expected)


@posix_only
def test_truncation_of_renamed_source_is_detected(tmp_path):
    source = save_source(tmp_path, "gguf")[0]
    weights = nq.load(source)
    renamed = source.rename(tmp_path / "renamed.gguf")
    nq.save(tmp_path / "first.gguf", weights)
    os.truncate(renamed, 100)
    with pytest.raises(nq.FileFormatError, match="was modified"):
        nq.save(tmp_path / "second.gguf", weights)


@posix_only
def test_truncation_between_check_and_read_does_not_crash(tmp_path):
    script = f"""
        import os, signal, numpy as np, nq
        from nq.io.source_guard import guard_files
        os.chdir({str(tmp_path)!r})
        for name in "ab":
            nq.save(f"{{name}}.gguf", {{"w": np.ones((4096, 256), np.float32)}})
        guarded, unguarded = nq.load("a.gguf"), nq.load("b.gguf")
        try:
            with guard_files(guarded.files):
                os.truncate("a.gguf", 0)
                nq.quantize(guarded["w"], "q8_0")
        except nq.FileFormatError as error:
            print("was modified" in str(error), flush=True)
        os.truncate("b.gguf", 0)
        if not os.fork():  # other faults must keep their default action
            unguarded["w"].sum()
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]) == signal.SIGBUS)
    """
    assert run_script(script).split() == ["True", "True"]


@posix_only
def test_fault_on_unguarded_file_does_not_hang_while_guarded_file_is_modified(tmp_path):
    script = f"""
        import os, signal, numpy as np, nq
        from nq.io.source_guard import guard_files
        os.chdir({str(tmp_path)!r})
        for name in "ab":
            nq.save(f"{{name}}.gguf", {{"w": np.ones((4096, 256), np.float32)}})
        guarded, unguarded = nq.load("a.gguf"), nq.load("b.gguf")
        if not os.fork():
            signal.alarm(60)
            with guard_files(guarded.files):
                os.truncate("a.gguf", 0)
                os.truncate("b.gguf", 0)
                unguarded["w"].sum()
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]) == signal.SIGBUS)
    """
    assert run_script(script) == "True"


def test_second_run_to_same_output_is_rejected(tmp_path):
    source, output = save_source(tmp_path / "source", "gguf")[0], tmp_path / "out.gguf"
    error_numbers = []

    def start_other_runs(plan):
        with pytest.raises(OSError, match="Another run is writing") as raised:
            models.quantize_model(source, output, "f32", overwrite=True)
        error_numbers.append(raised.value.errno)
        models.quantize_model(source, tmp_path / "other.gguf", "f32")

    models.quantize_model(source, output, "f16", on_plan=start_other_runs)
    assert error_numbers == [errno.EBUSY]
    assert nq.load(output)["blk.0.ffn_up.weight"].dtype == np.float16
    assert sorted(os.listdir(tmp_path)) == ["other.gguf", "out.gguf", "source"]


def test_overlapping_writes_do_not_mix(tmp_path):
    output = tmp_path / "out.bin"

    def generate_buffers():
        yield b"first "
        write_file(output, FileContents(6, [b"second"]), overwrite=True)
        assert output.read_bytes() == b"second"
        yield b"writer"

    write_file(output, FileContents(12, generate_buffers()), overwrite=True)
    assert (output.read_bytes(), os.listdir(tmp_path)) == (b"first writer", ["out.bin"])


KILLED_WRITER = """
import contextlib, pathlib, sys
from nq.io.locking import create_temporary_file, lock_output
stack = contextlib.ExitStack()
for output in map(pathlib.Path, sys.argv[1:]):
    for context in (lock_output, create_temporary_file, create_temporary_file):
        stack.enter_context(context(output))
print(flush=True)
input()
"""


def test_files_of_killed_process_are_removed(tmp_path, monkeypatch):
    source, output = save_source(tmp_path / "source", "gguf")[0], tmp_path / "out.gguf"
    command = sys.executable, "-c", KILLED_WRITER, output, tmp_path / "other.gguf"

    def count_owned_files():
        return len(list(tmp_path.glob(".nq-*")))

    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr(locking, "MIN_ABANDONED_AGE_SECONDS", -60)
            models.quantize_model(source, tmp_path / "third.gguf", "f16")
        with pytest.raises(OSError, match="Another run is writing"):
            models.quantize_model(source, output, "f16")
        assert count_owned_files() == 6
        child.kill()
    models.quantize_model(source, output, "f16")
    assert count_owned_files() == 3  # those of other.gguf, which are recent
    for path in tmp_path.glob(".nq-*"):
        os.utime(path, (0, 0))
    models.quantize_model(source, output, "f16", overwrite=True)
    assert count_owned_files() == 0


@posix_only
def test_file_system_without_locks_is_writable(tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", fail_flock)
    models.quantize_model(save_source(tmp_path, "gguf")[0], tmp_path / "out.gguf", "f16")
    assert sorted(os.listdir(tmp_path)) == ["model.gguf", "out.gguf"]


def test_failed_rename_on_windows_leaves_no_file(tmp_path, monkeypatch):
    def fail_replace(*_):
        raise PermissionError(errno.EACCES, "The output is open in another process")

    monkeypatch.setattr(locking, "sys", SimpleNamespace(platform="win32"))
    nq.save(tmp_path / "out.gguf", {})
    monkeypatch.setattr(os, "replace", fail_replace)
    with pytest.raises(PermissionError), locking.lock_output(tmp_path / "out.gguf"):
        nq.save(tmp_path / "out.gguf", {}, overwrite=True)
    assert os.listdir(tmp_path) == ["out.gguf"]
