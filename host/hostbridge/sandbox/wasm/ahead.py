"""Builds a missing guest before a Run needs it, with the CPU time that nothing else wants."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hostbridge_protocol.errors import HostError

from ...processes import recipes
from ...processes.forkserver import ChildMain
from ...processes.template import ForkTemplate
from ...util import paths
from ...util.threads import in_thread
from . import artifact

_NICENESS = 10  # not the most: a Run may come to wait for it on a busy machine


async def build(packages: Sequence[str]) -> None:
    """As a template, it ends with the host. A Run that comes meanwhile waits for its lock."""
    with contextlib.suppress(HostError, OSError, RuntimeError):  # a Run meets the cause, and reports it
        if not await in_thread(lambda: (artifact.locate(paths.cache(), packages) / artifact.MANIFEST).exists()):
            async with contextlib.AsyncExitStack() as exits:
                builder = ForkTemplate(recipes.guests(packages)._replace(module=__name__))
                exits.push_async_callback(builder.close)
                await builder.server()


def preload(args: list[str], report: Callable[[str], None]) -> tuple[dict[str, Any], ChildMain]:
    cache, *packages = args
    os.nice(_NICENESS)
    artifact.ensure(Path(cache), packages, report)
    return {}, lambda channel, setup: None
