"""The host of one session: its table, its ledger and store, its agents and its sandbox, put together."""

import contextlib
import importlib
import inspect
import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..agents import resume
from ..agents.agent import Agent
from ..agents.family import Family
from ..agents.tree import Tree
from ..broker.approval import Approvals, Approver
from ..broker.broker import Broker
from ..broker.handler import Table, build_table
from ..broker.plan import Plan, granted
from ..config import Config, ConfigError
from ..config.sources import LOCAL_FILE, Loaded
from ..handlers.describe import describe
from ..models.base import Model, Usage
from ..models.calls import ModelCalls
from ..models.catalog import Catalog
from ..models.ledger import Ledger
from ..processes import confinement, descriptors, recipes
from ..processes.schemas import SchemaChecker
from ..processes.template import ForkTemplate
from ..runtimes.runtime import Runtimes
from ..sandbox.run.service import Sandboxes
from ..skills.catalog import Skills
from ..store.database import Database
from ..store.history import History
from ..store.recorder import Recorder
from ..util import paths

if TYPE_CHECKING:
    from ..agents.prompting import Prompts

# What a resume takes from the session's record. None of it is secret.
RESUMED_SETTINGS = {"model", "agents", "budget", "features", "models"}

_log = logging.getLogger("hostbridge")


def _families(config: Config) -> Iterator[type[Family]]:
    """Only the families whose condition holds. Their order is the order of their hooks."""
    features = config.features
    for module, name, wanted in (
        ("agents", "Agents", True),
        ("sandbox", "Runs", True),
        ("session", "Housekeeping", True),
        ("skills", "SkillFiles", config.skills),
        ("observation", "Observation", features.observe),
        ("compaction", "Compaction", features.compact),
        ("refinement", "Refinement", features.refine),
        ("goals", "Goals", features.goals),
        ("heartbeats", "Heartbeats", features.heartbeats),
        ("messages", "Messages", features.messages),
        ("mcp", "McpServers", config.mcp),
    ):
        if wanted:
            yield getattr(importlib.import_module(f"hostbridge.handlers.{module}"), name)


class Host:
    def __init__(
        self,
        loaded: Loaded,
        handlers: Iterable[object] = (),
        approver: Approver | None = None,
        model: Model | None = None,
        resuming: str | None = None,
    ) -> None:
        self.config = config = descriptors.fitted(loaded.config)
        self._loaded = loaded
        self._sources = [*config.handlers, *handlers]
        self.resumed = resuming
        self._exits = contextlib.AsyncExitStack()
        self._own = build_table(self._sources)
        self.skills = Skills(config.skills, self._handler_files())
        self.policy = self._policy()
        settings = loaded.config.model_dump(mode="json", include=RESUMED_SETTINGS, exclude_none=True)
        self.recorder = Recorder(Database(), settings, resuming)
        self.history = History(self.recorder.database)
        self.catalog = Catalog(config, model, loaded.hint)
        self.ledger = Ledger(config.budget)
        self.models = ModelCalls(config, self.catalog, self.ledger, self.recorder, resumed=resuming is not None)
        self.schemas = SchemaChecker()
        self.kernel_template = ForkTemplate(recipes.KERNELS)
        self._cluster = None
        if config.cluster.ray_address:
            from ..cluster.placement import Cluster

            self._cluster = Cluster(config, self.policy)
        self.sandboxes = Sandboxes(config.sandbox, self.schemas, self._cluster)
        self.tree = Tree(self)
        self.families = [family(self) for family in _families(config)]
        self._built_in = build_table(
            [describe, *(one for family in self.families for one in family.handlers())], check=False
        )
        self.built_in = set(self._built_in)
        self.person_only = [name for family in self.families for name in family.person_only]
        self.table: Table = {}
        self.broker = Broker(self.table, Plan({}), Approvals(approver, config.approval.expires_s), self.recorder)
        self.rebuild_table()

    @cached_property
    def prompts(self) -> "Prompts":
        from ..agents.prompting import Prompts

        return Prompts(self.config.agents.templates)

    @cached_property
    def runtimes(self) -> Runtimes:
        from ..runtimes.local import LocalRuntimes

        local = LocalRuntimes(self.kernel_template, self.policy, self.sandboxes, self.config.agents.cell_timeout_s)
        return self._cluster.runtimes(local) if self._cluster else local

    async def __aenter__(self) -> Self:
        # Left in reverse: callers first, then what they use, and the store last of all.
        self._exits.callback(self.recorder.close)
        parts: list[Any] = [self.catalog, self.schemas, self.kernel_template, self.sandboxes, *self.families]
        for part in parts:
            self._exits.push_async_callback(part.close)
        self._exits.push_async_callback(self._close_agents)
        try:
            self._seat_the_person()
            for family in self.families:
                await family.start()
        except BaseException:
            await self._exits.aclose()
            raise
        for problem in self.problems():
            if problem != self._loaded.hint:
                _log.warning("%s", problem)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exits.aclose()

    def warm_up(self) -> None:
        """If agents can be expected, get the model's client and a few runtimes ready in the background."""
        if self.catalog.default:
            self.catalog.prepare()
            self.runtimes.prepare(self.tree.default_runtime())

    def greeting(self) -> dict[str, Any]:
        """What the person's kernel is told when the host attaches."""
        return {"skills": self.skills.index(with_folders=True)}

    def problems(self) -> list[str]:
        grants = {"agents.grants": self.config.agents.grants, "sandbox.grants": self.config.sandbox.grants}
        names = [*self.table, "sandbox.workspace", "sandbox.native"]
        idle = [
            f'{setting} names "{grant}", which matches no handler'
            for setting, listed in grants.items()
            for grant in listed
            if not grant.startswith("mcp.") and not any(granted(name, [grant]) for name in names)
        ]
        reported = (problem for family in self.families for problem in family.problems())
        return [*filter(None, [self._loaded.hint]), *self.skills.problems, *reported, *idle]

    def reload(self) -> None:
        """Agents and Runs that have started keep their Plans. If a handler file is broken, nothing changes."""
        own = build_table(self._sources, reload=True)
        self._check_names(own)
        self._own, self.skills = own, Skills(self.config.skills, self._handler_files())
        self.rebuild_table()

    def rebuild_table(self) -> None:
        self._check_names(self._own)
        tools = {entry.name: entry for family in self.families for entry in family.tools()}
        self.table.clear()
        self.table.update(tools | self._own | self._built_in)
        self.broker.plan = Plan(self.table)

    def _check_names(self, own: Table) -> None:
        for name in own.keys() & self.built_in:
            raise ConfigError(f'"{name}" is a built-in type; give your handler another name')

    def _seat_the_person(self) -> None:
        roots = []
        if self.resumed:
            self.recorder.claim()
            roots = resume.restore(self)
            self.ledger.take_over(
                sum((root.tree_usage for root in roots), Usage()),
                self.history.session(self.resumed)["seconds"],
            )
        self.person = next((root for root in roots if root.task is None), None) or self.tree.add(
            Agent("you", None, None)
        )
        self.person.broker, self.broker.agent_id = self.broker, self.person.id
        self.recorder.agent(self.person)

    async def _close_agents(self) -> None:
        await self.broker.close()
        await self.tree.close()
        if "runtimes" in vars(self):
            await self.runtimes.close()

    def _handler_files(self) -> list[Path]:
        functions = (inspect.unwrap(entry.function) for entry in self._own.values())
        files = {getattr(getattr(function, "__code__", None), "co_filename", "") for function in functions}
        return [Path(file) for file in {*files, *map(str, self._sources)} if file.endswith(".py")]

    def _policy(self) -> confinement.Policy:
        from jupyter_core.paths import jupyter_runtime_dir

        agents = self.config.agents
        secret = [paths.home(), paths.cache(), paths.user_config().parent, LOCAL_FILE, *self._loaded.files]
        code = [*self._handler_files(), *self.config.skills, *filter(None, [agents.templates])]
        hidden = [*secret, Path(jupyter_runtime_dir())]
        return confinement.make_policy(
            agents.read, agents.write, agents.network, agents.memory_mb, agents.scratch_mb, hidden, code
        )
