"""The template of sandbox workers."""

from collections.abc import Sequence

from .. import paths
from ..processes.template import Template

_SMALL = {"TOKIO_WORKER_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # a worker has one guest and needs no more


def worker_template(packages: Sequence[str]) -> Template:
    return Template(f"{__package__}.worker", [str(paths.cache()), *packages], _SMALL)
