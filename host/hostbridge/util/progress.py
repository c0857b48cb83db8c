"""Tells whoever started the process about a long wait."""

import sys


def show_step(step: str) -> None:
    print(f"hostbridge: {step}", file=sys.stderr, flush=True)
