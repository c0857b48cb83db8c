"""A family of built-in handlers, and the points at which it may take part in an agent's conversation."""

from collections.abc import Mapping

from hostbridge_protocol.errors import HostError

from ..broker.context import Context
from ..broker.handler import Handler, handlers_in
from .agent import Agent
from .conversation import Conversation


class Family:
    """Its `@handler` methods join the table. Every hook does nothing unless it is overridden."""

    def __init__(self, agents: Mapping[str, Agent]) -> None:
        self.agents = agents

    def handlers(self) -> list[Handler]:
        """What it adds to the table: by default, its `@handler` methods."""
        return list(handlers_in(self))

    def problems(self) -> list[str]:
        """What is wrong with its set-up, one line each, for `%host`."""
        return []

    def caller(self, ctx: Context) -> Agent:
        """The agent that made a request."""
        return self.agents[ctx.agent_id or ""]

    def driven(self, ctx: Context, what: str) -> Agent:
        """The caller, for a handler that is of use only where a model drives."""
        agent = self.caller(ctx)
        if agent.conversation is None:
            why = "acts on a model's conversation, and no model drives this kernel; use it in an agent's cell"
            raise HostError(f"{what} {why}", "no_conversation")
        return agent

    async def reminder(self, agent: Agent) -> str:
        """What the model must know from the start, and again after a summary or a resume."""
        return ""

    async def before_step(self, agent: Agent, conversation: Conversation) -> None:
        """The model is about to be called."""

    async def make_room(self, agent: Agent, conversation: Conversation) -> bool:
        """The provider found the conversation too long. True if it is shorter now."""
        return False

    async def after_turn(self, agent: Agent, conversation: Conversation) -> None:
        """The agent has answered. Saying something to it starts another turn."""

    def before_idling(self, agent: Agent, conversation: Conversation) -> None:
        """The agent lives on after its answer, to wait for news."""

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
