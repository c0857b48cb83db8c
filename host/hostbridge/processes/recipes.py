"""The four kinds of template."""

from collections.abc import Sequence

from ..util import paths
from .spawning import Recipe

NATIVE = Recipe("hostbridge.sandbox.native.worker")
SCHEMAS = Recipe("hostbridge.processes.schema_worker")


def kernels(imports: Sequence[str] = ()) -> Recipe:
    """With `imports`, it is for confined kernels only."""
    quiet = (("PYDEVD_DISABLE_FILE_VALIDATION", "1"),)
    return Recipe("hostbridge.kernels.forked", ("hostbridge_kernel.owned", *imports), quiet)


def guests(packages: Sequence[str] = ()) -> Recipe:
    small = ("TOKIO_WORKER_THREADS", "1"), ("MALLOC_ARENA_MAX", "1")  # a worker has one guest and needs no more
    return Recipe("hostbridge.sandbox.wasm.worker", (str(paths.cache()), *packages), small)
