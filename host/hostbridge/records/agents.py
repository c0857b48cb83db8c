"""What an agent is started with."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from hostbridge_protocol.contexts import Kind
from hostbridge_protocol.runs import RuntimeName

from .messages import Thinking
from .usage import Usage

Status = Literal["idle", "queued", "running", "completed", "failed", "cancelled"]
UNFINISHED = ("queued", "running")

T = TypeVar("T")
# One that was not given is left out, so that it changes neither a record nor what makes a map the same map.
Option = Annotated[T | None, Field(exclude_if=lambda value: value is None)]


class ContextRef(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    handle: str
    kind: Kind
    size: int
    description: str
    preview: str = ""  # its start as text, or with `whole` all of it
    whole: bool = False


class CallBudget(BaseModel):
    """The option `budget`."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    calls: Option[Annotated[int, Field(ge=0)]] = None
    tokens: Option[Annotated[int, Field(ge=0)]] = None
    usd: Option[Annotated[float, Field(ge=0)]] = None


class GivenBudget(CallBudget):
    """Agents whose budgets have the same `id` share it."""

    id: str
    of_a_map: Option[bool] = None
    before: Option[Usage] = None  # what this agent and those below it had used by then


class SkillRef(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    sha256: str  # of the names and contents of the files that the agent gets


class ToolSpec(BaseModel):
    """A function that an agent calls by `name`. `type` is what its requests and receipts call it."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    name: Annotated[str, Field(max_length=200)]
    type: Annotated[str, Field(min_length=1, max_length=200)]
    signature: Annotated[str, Field(max_length=100_000)]
    description: Annotated[str, Field(max_length=100_000)]
    takes_data: bool  # or strict JSON, as a handler does
    digest: Option[Annotated[str, Field(max_length=64)]] = None  # of its code
    key: Option[Annotated[str, Field(max_length=300)]] = None  # in its giver's toolbox; none if it is passed on


class AgentSpec(BaseModel):
    """A resume starts from it. The store and `sessions show` call it `task`. Its options can change between turns."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    prompt: str
    model: str
    runtime: RuntimeName
    thinking: Thinking | None = None
    output_schema: Any = None
    context: ContextRef | None = None
    image: str | None = None
    cell_id: str | None = None
    cell_source: str | None = None
    ceiling: list[str] | None = None  # the Plan of the Run that started it, if one did
    conversation: bool = False  # it was made to take messages, and `prompt` is the first
    folder: str | None = None  # where a person began that conversation
    instructions: Option[str] = None
    skills: Option[list[SkillRef]] = None  # without it, whichever are configured
    temperature: Option[float] = None
    sub_model: Option[str] = None
    max_turns: Option[int] = None
    max_depth: Option[int] = None  # the levels of agents that it may have below it
    budget: Option[GivenBudget] = None
    trial: Option[bool] = None  # it is one of an experiment's
    files: Option[dict[str, ContextRef]] = None  # that its working folder starts with
    tools: Option[list[ToolSpec]] = None
    payer: Option[str] = None  # the agent whose call of a tool started it

    def identity(self) -> dict[str, Any]:
        """All that makes a task the same task. A budget decides only how far it gets."""
        tools = {"tools": [tool.model_dump(exclude={"key"}) for tool in self.tools]} if self.tools else {}
        return self.model_dump(exclude={"cell_id", "cell_source", "budget", "payer", "tools"}) | tools
