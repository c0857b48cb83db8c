"""The host of one session: its parts, put together. No part sees this whole; each is given what it uses."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..agents.admission import Admission
from ..agents.agent import new_agent_id
from ..agents.briefing import Briefings
from ..agents.family import Family
from ..agents.keeping import Keeper
from ..agents.lives import Lives
from ..agents.prompting import Prompts
from ..agents.toolboxes import Toolboxes
from ..agents.tree import Tree
from ..broker.approval import Approvals, Approver
from ..broker.broker import Broker
from ..broker.caller import Caller
from ..broker.handler import collect
from ..broker.plan import granted
from ..config import MB, Config, ConfigError
from ..config.sources import Loaded
from ..handlers.agents import Agents
from ..handlers.batches import KeptWork
from ..handlers.budget import Budget
from ..handlers.chat import Chat
from ..handlers.compaction import Compaction
from ..handlers.conversations import Conversations
from ..handlers.describe import describe
from ..handlers.experiments import Experiments
from ..handlers.goals import Goals
from ..handlers.messages import Messages
from ..handlers.models import Models
from ..handlers.observation import Observation
from ..handlers.refinement import Refinement
from ..handlers.runtime import RuntimeNeeds
from ..handlers.sandbox import Runs
from ..handlers.session import Housekeeping
from ..handlers.settings import Settings
from ..handlers.skills import SkillFiles
from ..handlers.tools import Tools
from ..handlers.waits import CellEnds
from ..models.base import Model
from ..models.calls import ModelCalls
from ..models.catalog import Catalog
from ..models.ledger import Ledger
from ..processes import confinement, descriptors
from ..processes.schemas import SchemaChecker
from ..records.events import Events, SettingsChanged
from ..records.rows import SessionRow
from ..reports.cell_views import CellViews
from ..reports.record import of_agent
from ..reports.stalls import Stalls
from ..runtimes.admission import RuntimeAdmission
from ..runtimes.here import HereRuntime
from ..runtimes.local import Lend
from ..skills.catalog import Skills
from ..store.batches import Batches
from ..store.contexts import Contexts
from ..store.recall import StoredReplies
from ..store.recorder import Recorder
from ..store.store import Store, new_session_id
from ..util import paths, secrets
from ..util.tasks import close_all
from .edits import Edits
from .own import Own
from .places import Places

if TYPE_CHECKING:
    from ..reports.spans import Spans

# What a resume takes from the session's record. None of it is secret.
RESUMED_SETTINGS = {"model", "agents", "budget", "features", "models"}
_FEATURES = ("observe", "compact", "refine", "goals", "heartbeats", "messages")  # in the order of their hooks
_KEEP_THEIR_REACH = (
    "Agents and conversations that have begun keep the files, network and memory that they had. "
    "`%%chat --new` begins one under the new settings."
)

_log = logging.getLogger("hostbridge")


class Resumed(NamedTuple):
    session: SessionRow
    person_id: str | None


class Host:
    def __init__(
        self,
        loaded: Loaded,
        handlers: Iterable[object] = (),
        approver: Approver | None = None,
        model: Model | None = None,
        resumed: Resumed | None = None,
        folder: str | os.PathLike[str] | None = None,
        *,
        lend_kernels: Lend | None = None,
        record: bool = True,
    ) -> None:
        """Without `record` it leaves nothing in the store."""
        self.is_recorded = record
        self.config = config = descriptors.fitted(loaded.config)
        self.resumed = resumed
        self.folder = os.path.abspath(folder or os.curdir)  # where the person's cells run
        self.key_variables: list[str] = []
        self._note_keys()
        self._exits = contextlib.AsyncExitStack()

        self.events = events = Events()
        self.store = store = Store(resumed.session.id if resumed else new_session_id())
        if record:
            Recorder(store, events, _resumed(loaded.config))
        self.contexts = Contexts(store.folder, events)

        self.schemas = SchemaChecker()
        self.skills = Skills(store.folder, self.folder)
        self.own = Own(config, handlers, self.skills, self.schemas)
        self.table = self.own.table
        person = Caller("person", (resumed and resumed.person_id) or new_agent_id())
        self.broker = Broker(
            self.table, Approvals(approver, config.approval.expires_s), person, events, store.committed
        )

        self.catalog = Catalog(config, model, loaded.hint)
        self.ledger = Ledger(config.budget, events)
        self.models = ModelCalls(config, self.catalog, self.ledger, events, store.committed, StoredReplies(store))

        self.policy = self._policy(loaded)
        self.keeper = Keeper(config.agents, self.policy, self.contexts, store.session_id)
        self.runtimes = Places(config, self.policy, self.schemas, lend_kernels)
        self.kernel_template, self.sandboxes = self.runtimes.kernel_template, self.runtimes.sandboxes

        runtimes = RuntimeAdmission(config.agents, self.sandboxes.images)
        self.toolboxes = Toolboxes(self.table, self.contexts, config.agents)
        self.admission = Admission(
            config, self.catalog, self.ledger, self.schemas, runtimes, self.contexts, self.skills, self.toolboxes
        )
        prompts = Prompts(config.agents.templates)
        self.families: list[Family] = []
        self.here: dict[str, HereRuntime] = {}  # agents whose cells the person's kernel is running
        self.briefings = Briefings(config, self.catalog, self.table, self.skills, prompts)
        self.lives = lives = Lives(
            config.agents,
            self.broker,
            self.table,
            self.runtimes,
            self.skills,
            self.models,
            self.ledger,
            self.schemas,
            self.briefings,
            store,
            self.contexts,
            self.keeper,
            self.families,
            self.toolboxes,
        )
        self.tree = Tree(self.broker, lives, store, prompts)
        self.conversations = Conversations(
            self.tree, self.admission, self.briefings, self.keeper, store, events, self.folder, of_agent
        )
        self.stalls = Stalls(events)
        self.settings = Settings(self.tree.agents, loaded, self.catalog, self._apply, self._hint)
        self._hint(loaded.hint)
        self._always = list(self._families(prompts))
        self._features: dict[str, Family] = {}
        self._offer()
        self.edits = Edits(self.own, config)
        self._spans: Spans | None = None
        self._trace()

    async def __aenter__(self) -> Self:
        # After the store, so that a collector that is down puts no record at risk.
        self._exits.push_async_callback(lambda: close_all(*filter(None, [self._spans])))
        if not self.is_recorded:
            self._exits.callback(self.contexts.leave_no_trace)
        # Left in reverse: callers first, then what they use, and the store last of all.
        self._exits.push_async_callback(close_all, self.store, self.contexts, self.catalog, self.schemas)
        self._exits.push_async_callback(self.runtimes.close_the_rest)
        self._exits.push_async_callback(lambda: close_all(*self._always, *self._features.values()))
        self._exits.push_async_callback(close_all, self.runtimes, self.tree, self.broker)
        self._exits.callback(self.tree.suspend)
        try:
            await self.tree.open(self.resumed is not None)
            if self.resumed:  # read again, now that no other host can add to it
                session = await self.store.read(lambda history: history.session(self.store.session_id))
                self.ledger.take_over(session.usage, session.seconds)
            for family in self.families:
                await family.start()
        except BaseException:
            await self._exits.aclose()
            raise
        for problem in self.problems():
            if problem != self.settings.loaded.hint:
                _log.warning("%s", problem)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exits.aclose()

    def warm_up(self) -> None:
        """If agents can be expected, get the model's client and a few runtimes ready in the background."""
        self.sandboxes.backends.pool.expect()
        if self.catalog.default:
            self.catalog.prepare(lambda: self.broker.calls_made)
            self.runtimes.prepare(self.admission.runtimes.default())

    def problems(self) -> list[str]:
        grants = {"agents.grants": self.config.agents.grants, "sandbox.grants": self.config.sandbox.grants}
        names = [*self.table.plan.handlers, "sandbox.workspace", "sandbox.native"]
        idle = [
            f'{setting} names "{grant}", which matches no handler'
            for setting, listed in grants.items()
            for grant in listed
            if not grant.startswith("mcp.") and not any(granted(name, [grant]) for name in names)
        ]
        reported = (problem for family in self.families for problem in family.problems())
        return [*reported, *self.edits.problems(), *idle, *self.catalog.problems()]

    def _trace(self) -> None:
        if self._spans is None and self.config.telemetry.spans != "off":
            try:
                from ..reports.spans import Spans
            except ImportError as error:
                raise ConfigError(f'telemetry.spans needs `pip install "hostbridge[otel]"`: {error}') from None
            self._spans = Spans(self.config, self.events, self.store.session_id, self.catalog.settings)

    def _families(self, prompts: Prompts) -> Iterator[Family]:
        """Their order is the order of their hooks."""
        config, agents = self.config, self.tree.agents
        yield self.settings
        yield (kept := KeptWork(agents, Batches(self.store), self.folder))
        yield (maps := Agents(self.tree, self.admission, self.store, self.events, kept, self.own.digest))
        yield Experiments(
            self.tree, self.admission, self.store, self.events, self.keeper, prompts, kept, maps, of_agent
        )
        yield self.conversations
        yield Chat(self.tree, self.admission, self.briefings, self.store, self.conversations, self.here)
        yield CellEnds(agents, CellViews(agents, self.events, self.stalls).draw_last)
        yield Budget(agents, self.ledger, self.events)
        yield Models(
            agents,
            self.catalog,
            self.models,
            self.ledger,
            self.events,
            self.schemas,
            prompts,
            kept,
            self.toolboxes,
        )
        yield Tools(agents, self.toolboxes)
        yield RuntimeNeeds(agents, self.contexts)
        yield Runs(agents, self.sandboxes, config.agents, self.settings.hint_for)
        yield Housekeeping(agents, self.skills, self._status, self._reload)
        yield SkillFiles(agents, self.skills, prompts)
        yield self.own.among(agents)

    def _feature(self, name: str) -> Family:
        agents, prompts = self.tree.agents, self.briefings.prompts
        match name:
            case "observe":
                return Observation(agents, self.store)
            case "compact":
                return Compaction(agents)
            case "refine":
                return Refinement(agents, self.store, self.broker.approvals, prompts)
            case "goals":
                return Goals(agents, prompts)
            case "messages":
                return Messages(agents, prompts)
        from ..handlers.heartbeats import Heartbeats

        return Heartbeats(agents, prompts)

    def _offer(self) -> None:
        """Make the families, and the table's built-in handlers, those that the configuration asks for."""
        wanted = [name for name in _FEATURES if getattr(self.config.features, name)]
        self._features |= {name: self._feature(name) for name in wanted if name not in self._features}
        families = [*self._always, *(self._features[name] for name in wanted)]
        built_in = [describe, *(entry for family in families for entry in family.handlers())]
        self.table.update(built_in=collect(built_in, check=False))
        self.families[:] = families

    async def _apply(self, loaded: Loaded) -> list[str]:
        """Put a configuration in force. What has begun goes on as it began, and nothing that was spent is forgotten."""
        config, new, known = self.config, descriptors.fitted(loaded.config), self.problems()
        if loaded.found != self.settings.loaded.found:  # else only the model is new
            await self.own.load(new)
        last = config.model_copy(deep=True)
        try:
            config.take_over(new)
            policy = self._policy(loaded)
            self._trace()
            self._offer()
            self.runtimes.configure(config, policy)
        except Exception:
            config.take_over(last)
            await self.own.load(config)
            self._offer()
            raise
        self._note_keys()
        self.edits.note_grants()
        self.catalog.configure(new_default=config.model != last.model)
        self.models.configure(config)
        self.briefings.prompts.configure(config.agents.templates)
        self.lives.resting.configure(config.agents.max_live, config.agents.saved_mb * MB)
        self.broker.approvals.expires_s = config.approval.expires_s
        edited = {key: limit for key, limit in config.budget if limit != getattr(last.budget, key)}
        self.ledger.change(self.ledger.budget.model_copy(update=edited))  # `budget.set` holds for the others
        notes = [problem for problem in self.problems() if problem not in known]
        if policy._replace(hidden=[]) != self.policy._replace(hidden=[]) and len(self.tree.agents) > 1:
            notes.append(_KEEP_THEIR_REACH)
        self.keeper.configure(policy, self.tree.agents)
        self.policy = policy
        self.events.publish(SettingsChanged(_resumed(loaded.config.model_copy(update={"budget": self.ledger.budget}))))
        if config.model != last.model:
            self.warm_up()
        return notes

    def _hint(self, hint: str) -> None:
        self.table.hint = self.catalog.hint = hint

    def _note_keys(self) -> None:
        self.key_variables += [named.api_key_env for named in self.config.models.named.values() if named.api_key_env]
        secrets.also_in(self.key_variables)

    def _status(self) -> dict[str, Any]:
        return {
            "session_id": self.store.session_id,
            "model": self.catalog.default,
            "runtime": self.admission.runtimes.default(),
            "usage": self.ledger.usage.to_dict(),
            "budget": self.ledger.budget.model_dump(),
            "skills": self.skills.index(),
            "own_handlers": sorted(self.table.plan.handlers.keys() - self.table.built_in.keys()),
            "problems": self.problems(),
        }

    async def _reload(self) -> list[str]:
        left = await self.own.reload()
        if (policy := self._policy(self.settings.loaded)) != self.policy:  # there is a new file to hide
            self.runtimes.configure(self.config, policy)
            self.keeper.configure(policy, self.tree.agents)
            self.policy = policy
        return left

    def _policy(self, loaded: Loaded) -> confinement.Policy:
        from jupyter_core.paths import jupyter_runtime_dir

        agents = self.config.agents
        secret = [paths.home(), paths.cache(), paths.user_config().parent, loaded.search.local, *loaded.files]
        code = [*self.own.handler_files(), *self.config.skills, *filter(None, [agents.templates])]
        hidden = [*secret, *self.own.secret_files, *self.skills.evals(), Path(jupyter_runtime_dir())]
        return confinement.make_policy(
            agents.read, agents.write, agents.network, agents.memory_mb, agents.scratch_mb, hidden, code
        )


def _resumed(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", include=RESUMED_SETTINGS, exclude_none=True)
