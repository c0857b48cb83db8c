"""`chat.*`: what `%%chat` and `%chat` ask of the host. A conversation is a child of the person's, known by its name."""

import itertools
import time
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line, without_surrogates

from ..agents.admission import Admission, Changes, ChildOptions
from ..agents.agent import Agent, Fields, Turn
from ..agents.briefing import Briefings
from ..agents.family import Family
from ..agents.lives import Letter
from ..agents.script import as_one_cell
from ..agents.tree import Tree
from ..agents.variables import Elsewhere, Given
from ..broker.context import Context
from ..broker.handler import handler
from ..models import plain
from ..records.cells import CellStatus
from ..runtimes.here import HereRuntime
from ..store import conversations
from ..store.conversations import Earlier
from ..store.store import Store
from ..util.secrets import redact
from .children import Text
from .conversations import Conversations, Variables

_LISTED = 20


class Stored(Fields):
    id: str
    name: str
    model: str
    began_with: str
    last_active: str


class Opened(Fields):
    id: str
    earlier: Stored | None = None  # this folder's last conversation, if a first message might have been meant for it


class Chat(Family):
    def __init__(
        self,
        tree: Tree,
        admission: Admission,
        briefings: Briefings,
        store: Store,
        talks: Conversations,
        here: dict[str, HereRuntime],
    ) -> None:
        super().__init__(tree.agents)
        self._tree = tree
        self._admission = admission
        self._briefings = briefings
        self._store = store
        self._talks = talks
        self._here = here
        self._defaults: dict[str, str | None] = {}  # the session's model at each conversation's last turn

    @handler("chat.open", audience="person")
    async def open(self, name: str, ctx: Context, new: bool = False, model: str | None = None) -> Opened:
        """The conversation with this name, begun if there is none or if it is to be `new`."""
        person = self.caller(ctx)
        if (last := person.named.get(name)) and not new:
            return Opened(id=last.id)
        options = ChildOptions(name=name, model=model)
        earlier = [] if new or any(child.converses for child in person.children.values()) else await self._find(None, 1)
        agent = await self._talks.open(options, person, ctx)
        if last:
            await self._tree.dismiss(last)
        return Opened(id=agent.id, earlier=next((_stored(one) for one in earlier if one.name == name), None))

    @handler("chat.send", audience="person", timeout_s=None)
    async def send(
        self,
        target: str,
        prompt: Text,
        ctx: Context,
        variables: Variables | None = None,
        model: str | None = None,
        here: Variables | None = None,
        cells: Annotated[str, Field(max_length=200_000)] = "",
        images: Annotated[list[bytes], Field(max_length=20)] | None = None,
        kwargs: Changes | None = None,
    ) -> dict[str, Any]:
        """As `rlm.send`, with the person's `cells` and their `images`. `model` holds from now on.

        The reply has the `answer`, and the `files` that the turn made or changed.
        With `here`, which describes variables by name, each cell comes as an event for the caller to run.
        """
        agent = self._tree.child(self.caller(ctx), target)
        async with self._talks.floor(agent, ctx), self._talks.copies(agent, variables or {}) as copies:
            assert agent.spec is not None
            text = self._briefings.message(
                without_surrogates(prompt), here or copies, None, redact(without_surrogates(cells))
            )
            approve = self._admission.config.chat.approve
            runtime = None if here is None else partial(HereRuntime, self._here, ctx.emit, approve)
            letter = Letter(text, Turn(text=text), copies, list(map(plain.image, images or ())), runtime)
            default = self._admission.catalog.default
            if not model and agent.spec.model == self._defaults.get(agent.id) != default:
                model = default  # it had no model of its own, and the person has chosen another since
            self._defaults[agent.id] = default
            if model:
                agent.spec = agent.spec.model_copy(update={"model": await self._admission.model(model, None)})
            agent.new_files.clear()
            answer = await self._talks.turn(agent, prompt, letter, ctx, show=True, changes=kwargs)
            return {"answer": answer, "files": list(agent.new_files)}

    @handler("chat.ran", effect="pure", audience="person")
    async def ran(self, id: str, status: CellStatus, messages: list[tuple[str, dict[str, Any]]], target: str) -> None:
        """The outcome of a cell that `chat.send` had the caller run. An interrupted one ends the turn."""
        if status == "interrupted" and target in self.agents:
            self.agents[target].cancel("you stopped it")
        if runtime := self._here.get(id):
            runtime.end(status, messages)

    @handler("chat.code", effect="pure", audience="person")
    async def code(self, target: str, ctx: Context) -> str:
        """The code that worked in a conversation's last turn with any, after what it needs from earlier turns."""
        agent = self._tree.child(self.caller(ctx), target)
        messages, cells, _ = await self._store.read(partial(conversations.past, agent.id))
        counts = itertools.accumulate(message.ran for message in messages)
        ends = [count for count, message in zip(counts, messages, strict=True) if message.final]
        worked = [cell.number for cell in cells if cell.status == "ok"]
        turn = {number for number in worked if number > max((end for end in ends if end < worked[-1]), default=0)}
        elsewhere = set(agent.load(Elsewhere).cells)
        wanted = turn - elsewhere or turn
        usable = [
            cell for cell in cells if cell.number in wanted or not (cell.number in elsewhere or wanted <= elsewhere)
        ]
        if code := as_one_cell(usable, wanted, [] if wanted <= elsewhere else agent.load(Given).arrivals):
            return code
        raise HostError("no code has worked in this conversation yet", "not_found")

    @handler("chat.list", effect="pure", audience="person")
    async def list_stored(self) -> list[Stored]:
        """The conversations that were held in this folder, the latest first."""
        # One that was resumed is stored once for each session, with the same beginning.
        latest = {(one.spec.cell_id, one.spec.prompt): one for one in reversed(await self._find(None, 50 * _LISTED))}
        return [_stored(one) for one in sorted(latest.values(), key=lambda one: -one.active)[:_LISTED]]

    @handler("chat.resume", audience="person", timeout_s=None)
    async def resume(self, ctx: Context, id: str | None = None, name: str | None = None) -> Stored:
        """Go on with a stored conversation, by its id or its session's; by default this folder's last."""
        person, found = self.caller(ctx), await self._find(id, 50)
        if not found:
            where = f"has the id {id!r}" if id else f"was held in {self._talks.folder}"
            raise HostError(f"no stored conversation {where}; `%chat list` shows this folder's", "not_found")
        if id and len({one.session_id for one in found}) > 1:
            raise HostError(f"several conversations match {id!r}; give more of the id", "not_found")
        earlier, agent = found[0], self.agents.get(found[0].id)
        last = person.named.get(name := name or ("chat" if earlier.name == "root" else earlier.name))
        if agent is None or agent.parent is not person:
            agent = await self._adopt(earlier, name, ctx)
        person.named[name] = agent
        if last and last is not agent:
            await self._tree.dismiss(last)
        return _stored(earlier._replace(id=agent.id, name=name, spec=agent.spec or earlier.spec))

    async def _adopt(self, earlier: Earlier, name: str, ctx: Context) -> Agent:
        """Under this session's settings, and with its own model and runtime where those allow them."""
        admission, was = self._admission, earlier.spec
        if not admission.catalog.default and was.model not in admission.catalog.names:
            line = f"%model {was.model}" + " --base-url URL" * (":" not in was.model)
            how = f"Run `{line}`, which it had, or choose another; then `%chat resume` again. Neither calls the model"
            raise HostError(
                f"a conversation needs a model, and none is set. {how}. {admission.catalog.hint}".strip(), "no_model"
            )
        model = was.model if was.model in admission.catalog.names else None
        runtime = was.runtime if was.runtime == "sandbox" else None
        spec = await admission.admit(was.prompt, ChildOptions(model=model, runtime=runtime), self.caller(ctx), ctx)
        if was.context:
            await admission.contexts.adopt(earlier.session_id, was.context)
        now = {"model": spec.model, "runtime": spec.runtime, "image": None, "folder": self._talks.folder}
        now["payer"] = None
        now["sub_model"] = was.sub_model if was.sub_model in admission.catalog.names else None
        spec = await admission.changed(was.model_copy(update=now), Changes(budget=was.budget), None, ctx)
        return await self._tree.adopt(earlier, spec, self.caller(ctx), name)

    async def _find(self, id: str | None, limit: int) -> list[Earlier]:
        return await self._store.read(partial(conversations.of_people, self._talks.folder, id, limit))


def _stored(one: Earlier) -> Stored:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.active))
    return Stored(
        id=one.id, name=one.name, model=one.spec.model, began_with=one_line(one.spec.prompt, 80), last_active=when
    )
