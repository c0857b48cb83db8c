"""numpy, pandas and pyplot take a kernel over a second to import. Once a session's agents seem to use them, a second
template imports them in the background, and kernels are forked from that. No other session pays for it."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import re
from collections.abc import Collection, Sequence
from functools import cached_property

from hostbridge_protocol.errors import HostError

from ..processes import recipes
from ..processes.template import ForkTemplate
from ..records.agents import ContextRef
from ..util.tasks import Tasks

USUAL = ("numpy", "pandas", "matplotlib.pyplot")
# In units of numpy's import. Those of matplotlib include its font cache, and the template's a kernel's own modules.
_COSTS = {"numpy": 1, "pandas": 3, "matplotlib": 8}
_TEMPLATE_COST = 4 + sum(_COSTS.values())
_BRINGS = {
    **dict.fromkeys(("numpy", "scipy", "sklearn"), ("numpy",)),
    **dict.fromkeys(("pandas", "statsmodels"), ("numpy", "pandas")),
    **dict.fromkeys(("matplotlib", "pylab"), ("numpy", "matplotlib")),
    "seaborn": ("numpy", "pandas", "matplotlib"),
}
_IMPORT = re.compile(r"\b(?:import|from) [\w ,.]+")
_WORD = re.compile(r"\w+")
_ANALYSIS = re.compile(r"\b(?:numpy|pandas|matplotlib|dataframe|csv|plot|chart|histogram)s?\b", re.IGNORECASE)
_TASK_CHARS = 2000
AFTER_S = 3.0  # a session that ends sooner would only have paid for it
_LONGEST_WAIT_S = 20

_log = logging.getLogger("hostbridge")


def imported_by(code: str) -> set[str]:
    return _named_in(" ".join(_IMPORT.findall(code)))


def _named_in(text: str) -> set[str]:
    return {name for word in _WORD.findall(text) for name in _BRINGS.get(word, ())}


def hints(task: str, context: ContextRef | None) -> tuple[tuple[str, ...], bool]:
    """What an agent's runtime will import to hold its context, and whether its task sounds like work for them."""
    shown = f"{context.description} {context.preview}" if context and context.handle.startswith("data") else ""
    return tuple(_named_in(shown)), bool(_ANALYSIS.search(task, 0, _TASK_CHARS))


class Libraries:
    """The template of those of `names` that are installed. If it cannot be had, kernels import for themselves.

    With `always`, every kernel waits for it.
    """

    def __init__(self, names: Sequence[str] = USUAL, always: bool = False) -> None:
        self.always = always
        self._names = names
        self._has_failed = False
        self._tasks = Tasks()
        self._preparing: asyncio.Task[None] | None = None
        self._now = asyncio.Event()

    @property
    def ready(self) -> ForkTemplate | None:
        return self._template if self._preparing and self._template.is_ready else None

    def expect(self, at_once: bool = False) -> None:
        """Kernels are likely to want them."""
        if self._has_failed or not self._installed or self.ready:
            return
        if self._preparing is None or self._preparing.done():
            self._now.clear()
            self._preparing = self._tasks.spawn(self._prepare())
        if at_once:
            self._now.set()

    async def for_kernel(self, needs: Collection[str], kernels: int) -> ForkTemplate | None:
        """It waits only if that is sooner than so many kernels at once can import what this one `needs`."""
        pays = self.always or kernels * sum(map(_COSTS.__getitem__, needs)) > _TEMPLATE_COST * (os.cpu_count() or 1)
        if pays or needs:
            self.expect(at_once=pays)
        if pays and self._preparing and not self._preparing.done():
            await asyncio.wait([self._preparing])
        return self.ready

    async def close(self) -> None:
        self._has_failed = True
        await self._tasks.close()
        if self._preparing:
            await self._template.close()

    @cached_property
    def _installed(self) -> list[str]:
        return [name for name in self._names if _is_installed(name.partition(".")[0])]

    @cached_property
    def _template(self) -> ForkTemplate:
        return ForkTemplate(recipes.kernels(self._installed))

    async def _prepare(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._now.wait(), AFTER_S)
        loading = self._tasks.spawn(self._load())
        await asyncio.wait([loading], timeout=_LONGEST_WAIT_S)
        self._has_failed |= not loading.done()  # nobody waits for it again, though it is used if it gets ready

    async def _load(self) -> None:
        try:
            await self._template.server()
        except (HostError, OSError) as error:
            self._has_failed = True
            _log.info("kernels will import %s for themselves: %s", ", ".join(self._installed), error)


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ValueError:  # something without a spec stands in for it in this process
        return False
