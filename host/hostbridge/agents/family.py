"""A family of built-in handlers, and the points at which it may take part in an agent's conversation."""

from typing import TYPE_CHECKING, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from hostbridge_protocol.errors import HostError

from ..broker.context import Context
from ..broker.handler import Handler, handlers_in
from .agent import Agent

if TYPE_CHECKING:
    from ..app.host import Host
    from .conversation import Loop


class Fields(BaseModel):
    """A reply of a built-in handler, or the state that a family keeps."""

    model_config = ConfigDict(defer_build=True)


R = TypeVar("R", bound=Fields)


class Family:
    """Its `@handler` methods join the table. Every hook does nothing unless it is overridden."""

    person_only: ClassVar[tuple[str, ...]] = ()
    root_only: ClassVar[tuple[str, ...]] = ()

    def __init__(self, host: "Host") -> None:
        self.host = host

    def handlers(self) -> list[Handler]:
        return list(handlers_in(self))

    def tools(self) -> list[Handler]:
        """Handlers that come and go, and that an agent gets only by a grant."""
        return []

    def problems(self) -> list[str]:
        return []

    def conversation(self, ctx: Context, what: str) -> "Loop":
        """The caller's loop, for a handler that is of use only where a model drives."""
        loop = self.host.tree.loops.get(ctx.agent_id or "")
        if loop is None:
            why = "acts on a model's conversation, and no model drives this kernel; use it in an agent's cell"
            raise HostError(f"{what} {why}", "no_conversation")
        return loop

    def caller(self, ctx: Context) -> Agent:
        return self.host.tree.agents[ctx.agent_id or ""]

    def load(self, agent: Agent, kind: type[R]) -> R:
        stored = agent.state.get(kind.__name__)
        return kind.model_validate_json(stored) if stored else kind()

    def save(self, agent: Agent, state: Fields) -> None:
        """The class's name is the key in the store, so it is part of the stored format."""
        self.keep(agent, type(state).__name__, state.model_dump_json())

    def keep(self, agent: Agent, key: str, text: str | None) -> None:
        if text is None:
            del agent.state[key]
        else:
            agent.state[key] = text
        self.host.recorder.state(agent.id, key, text)

    def briefing(self, agent: Agent) -> str:
        """Text for the end of the agent's system prompt."""
        return ""

    async def before_step(self, loop: "Loop") -> None:
        """The model is about to be called."""

    async def make_room(self, loop: "Loop") -> bool:
        """The provider found the conversation too long. True if it is shorter now."""
        return False

    async def after_turn(self, loop: "Loop") -> None:
        """The agent has answered. Saying something to it starts another turn."""

    def keeps_alive(self, agent: Agent) -> bool:
        """Whether this family will prompt the agent again after an answer."""
        return self.seconds_until_news(agent) is not None

    def seconds_until_news(self, agent: Agent) -> float | None:
        """When this family will next have something to say to an idle agent, if ever."""
        return None

    async def start(self) -> None:
        """The session is opening."""

    async def close(self) -> None:
        """The session is closing."""
