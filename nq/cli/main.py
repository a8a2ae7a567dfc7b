"""Entry point of `nq`. A subcommand's module is imported only when it runs, so help is fast."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NoReturn

import nq
from nq.cli.streams import GuardedStream, configure_encoding, open_missing_streams
from nq.io.paths import as_path
from nq.io.reading import escape_control_characters
from nq.kernels.startup import defer_signals

MODEL_HELP = "a GGUF file, a Hugging Face directory or a hub name"


class _StoreOnce(argparse.Action):
    """Stores an option's value, and rejects a second one, which argparse would silently prefer."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, _: str | None = None
    ) -> None:
        given_options = vars(namespace).setdefault("given_options", set())
        if self.dest in given_options:
            raise argparse.ArgumentError(self, "may be given only once")
        given_options.add(self.dest)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("action", None, _StoreOnce)  # for arguments that name no action

    def error(self, message: str) -> NoReturn:
        _exit_with_error(f"{message} (see {self.prog} --help)", status=2)


def _add_quantize_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", **_describe_model(f"{MODEL_HELP}; or any safetensors file"))
    add("-o", "--output", type=as_path, metavar="OUT.gguf", help="needed except for --dry-run")
    add_target = command.add_mutually_exclusive_group().add_argument
    add_target(
        "--type",
        metavar="RECIPE",
        help="a recipe of llama-quantize, such as q8_0, iq4_xs or bf16 (default: q4_k_m)",
    )
    add_target(
        "--size", help="such as 900MB: choose the types that minimize error at this file size"
    )
    add_target("--bpw", type=float, metavar="BITS", help="like --size, in bits per weight")
    add(
        "--effort",
        choices=["fast", "best"],
        type=str.lower,
        default="fast",
        help="best takes minutes, about halves the error, and can resume (default: %(default)s)",
    )
    add(
        "--no-rescale",
        dest="rescale",
        action="store_false",
        help="with --effort best: do not rescale weights, so that the source's LoRA adapters fit",
    )
    add_calibration = command.add_mutually_exclusive_group().add_argument
    add_calibration(
        "--imatrix", type=as_path, metavar="FILE", help="from nq imatrix or llama-imatrix"
    )
    add_calibration(
        "--calibration",
        **_describe_texts("text files; the model generates text if needed and omitted"),
    )
    _add_chunks_option(command)
    add("--pure", action="store_true", help="the recipe's base type for every tensor")
    add(
        "--tensor-type",
        action="append",
        default=[],
        metavar="REGEX=TYPE",
        help="for tensors whose names match; may be repeated, and the first match wins",
    )
    add("--output-tensor-type", metavar="TYPE", help="for the output head")
    add("--token-embedding-type", metavar="TYPE", help="for the token embedding")
    add("--allow-requantize", action="store_true", help="accept tensors that are quantized already")
    add("--strict", action="store_true", help="fail if a weight cannot take its type")
    add(
        "--transpose",
        action="append",
        default=[],
        metavar="REGEX",
        help="for other safetensors files: matrices stored as (in, out); may be repeated",
    )
    add("--pre-tokenizer", metavar="NAME", help="llama.cpp's name for a checkpoint's pre-tokenizer")
    add(
        "--dry-run", action="store_true", help="show each tensor's type and the size; write nothing"
    )
    _add_overwrite_option(command)


def _add_imatrix_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", **_describe_model())
    add(
        "--calibration",
        required=True,
        **_describe_texts("text files that resemble the expected input"),
    )
    add(
        "-o",
        "--output",
        type=as_path,
        required=True,
        metavar="OUT",
        help=".gguf, .dat or .cimatrix",
    )
    _add_chunks_option(command)
    _add_overwrite_option(command)


def _add_eval_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("models", nargs="+", **_describe_model())
    add("--reference", **_describe_model("the model to measure KL divergence from"))
    add("--text", required=True, **_describe_texts("text files to score"))
    _add_chunks_option(command)
    add("--json", action="store_true", help="print JSON")


def _add_run_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", **_describe_model())
    add("prompt", metavar="PROMPT")
    add("--tokens", type=int, default=256, metavar="N", help="maximum to generate (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--seed", type=int, metavar="N", help="for sampling")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")


def _add_inspect_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", **_describe_model(f"{MODEL_HELP}; safetensors, UQFF or an imatrix", "FILE"))
    add("--json", action="store_true", help="print JSON, with no value truncated")


def _add_bench_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    list_settings: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--tables", **list_settings, help="as listed in docs/performance.md")
    add("--formats", **list_settings, type=str.lower, choices=list(nq.formats))
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--json", type=as_path, metavar="FILE", help="also write the results to this file")
    _add_overwrite_option(command)


def _describe_model(help: str = MODEL_HELP, metavar: str = "MODEL") -> dict[str, Any]:
    """Return `add_argument` settings for a model: a string, because it may be a hub name."""
    return {"type": os.path.expanduser, "metavar": metavar, "help": help}


def _describe_texts(help: str) -> dict[str, Any]:
    return {"type": as_path, "nargs": "+", "action": "extend", "metavar": "TEXT", "help": help}


def _add_chunks_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--chunks", type=int, metavar="N", help="maximum count of 512-token chunks"
    )


def _add_overwrite_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace an existing output")


COMMANDS = {
    "quantize": (_add_quantize_options, "quantize a model to a GGUF file that llama.cpp runs"),
    "imatrix": (_add_imatrix_options, "collect an importance matrix from text"),
    "eval": (_add_eval_options, "measure perplexity, and KL divergence from a reference"),
    "run": (_add_run_options, "generate text for a prompt"),
    "inspect": (_add_inspect_options, "list the contents of a model or an imatrix"),
    "bench": (_add_bench_options, "time nq against ggml, NumPy and the hardware's limits"),
}


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser("nq", description=nq.__doc__)
    parser.add_argument("--version", action="version", version=nq.__version__)
    parser.set_defaults(threads=None)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_options, description) in COMMANDS.items():
        add_options(command := commands.add_parser(name, help=description, description=description))
        if name != "inspect":
            command.add_argument(
                "--threads", type=int, metavar="N", help="by default, one for each core"
            )
    return parser


def _exit_with_error(message: object, status: int = 1) -> NoReturn:
    print(
        "nq:",
        escape_control_characters(" ".join(str(message).split("\n"))),
        file=sys.stderr,
        flush=True,
    )
    sys.exit(status)


def _format_error(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename} exists; --overwrite replaces a file"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _writes_file(options: argparse.Namespace) -> bool:
    """Whether the command's result is a file, so that it must continue if its stdout fails."""
    if options.command == "quantize":
        return not options.dry_run
    return options.command == "imatrix" or (options.command == "bench" and bool(options.json))


def _run_command(options: argparse.Namespace) -> None:
    # The default action of these signals skips cleanup, which would leave a temporary file.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if options.threads is not None:
        nq.set_num_threads(options.threads)
    with defer_signals():
        command = importlib.import_module(f"nq.cli.{options.command}")
    command.run_command(options)


def main(arguments: Sequence[str] | None = None) -> None:
    open_missing_streams()
    configure_encoding(sys.stdout)
    stdout = GuardedStream(sys.stdout)
    with redirect_stdout(stdout), redirect_stderr(GuardedStream(sys.stderr)):
        try:
            options = _build_parser().parse_args(arguments)
            stdout.is_required = not _writes_file(options)
            _run_command(options)
            stdout.flush()
        except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
            _exit_with_error(_format_error(error))
        except KeyboardInterrupt:
            sys.exit(130)
        finally:  # a failure of Python's own flush at exit would replace the exit status
            stdout.is_required = False
            stdout.flush()
