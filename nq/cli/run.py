"""`nq run`: stream the text that a model generates for a prompt."""

from __future__ import annotations

import argparse

from nq.io.reading import escape_control_characters
from nq.models.inference.generation import generate

# Whitespace and joiners that occur in ordinary text, although `str.isprintable` rejects them.
PRESERVED_CHARACTERS = "\n\t\u00a0\u202f\u3000\u200c\u200d"


def run_command(options: argparse.Namespace) -> None:
    pieces = generate(
        options.model,
        options.prompt,
        options.tokens,
        temperature=options.temperature,
        seed=options.seed,
        raw=options.raw,
    )
    for piece in pieces:
        print(escape_control_characters(piece, keep=PRESERVED_CHARACTERS), end="", flush=True)
    print()
