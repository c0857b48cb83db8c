"""The templates and the spare kernel that all interpreters on one loop share, so that a second one starts at once."""

import asyncio
import weakref

from ..config import AgentsConfig
from ..processes import recipes, spawning
from ..processes.confinement import Policy
from ..processes.template import ForkTemplate
from ..runtimes.kernel import ConfinedKernels
from ..runtimes.libraries import Libraries
from ..util.tasks import Tasks

_USUAL_IMPORTS = ("numpy", "pandas")


class _Shared:
    def __init__(self) -> None:
        self.templates: dict[tuple[str, ...], ForkTemplate] = {}
        self.libraries = Libraries(_USUAL_IMPORTS, always=True)
        self.last: tuple[object, ConfinedKernels] | None = None  # only the last settings have a spare
        self.closing = Tasks()


# A template keeps the environment that it started in, so an interpreter made in another needs its own.
_ByEnvironment = dict[frozenset[tuple[str, str]], _Shared]
_shared: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _ByEnvironment] = weakref.WeakKeyDictionary()


def lend(config: AgentsConfig, policy: Policy) -> ConfinedKernels:
    imports = tuple(config.imports or ())
    environment = frozenset(spawning.inherited().items())
    shared = _shared.setdefault(asyncio.get_running_loop(), {}).setdefault(environment, _Shared())
    template = shared.templates.setdefault(imports, ForkTemplate(recipes.kernels(imports)))
    if shared.last and (shared.last[0], shared.last[1].policy) == (config.imports, policy):
        shared.last[1].want_a_spare()  # a program that makes one interpreter needs none
        return shared.last[1]
    if shared.last:
        shared.closing.spawn(shared.last[1].close())
    shared.last = (
        config.imports,
        ConfinedKernels(template, policy, shared.libraries if config.imports is None else None),
    )
    return shared.last[1]


async def close() -> None:
    """For a loop that is about to end."""
    for shared in _shared.pop(asyncio.get_running_loop(), {}).values():
        await shared.closing.wait()
        for part in (*(shared.last or ())[1:], shared.libraries, *shared.templates.values()):
            await part.close()
