"""Rewrites the component that componentize-py makes. Whatever it does not fully understand stops the build."""

from typing import NamedTuple

from . import profiles
from .binary import NotUnderstoodError
from .inlining import inline
from .linking import link
from .patching import patch
from .writing import write

__all__ = ["NotUnderstoodError", "Rewritten", "patch", "rewrite"]

# It closes every descriptor, and has the C library ask for its mounts and streams again.
PROCEDURES = {"drop-handles": "__wasilibc_reset_preopens"}


class Rewritten(NamedTuple):
    code: bytes  # a component, which does not depend on what Python did before the snapshot
    image: bytearray  # the memory to give it


def rewrite(component: bytes) -> Rewritten:
    program, image = link(component, PROCEDURES)
    inline(program, profiles.load())
    return Rewritten(write(program), image)
