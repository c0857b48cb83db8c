"""Every setting and its default. docs/configuration.md says what each one means."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RuntimeName as RuntimeName

from .mcp import McpServerConfig, McpSource, unwrapped

MB = 1 << 20

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0, lt=1e9)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _with_scheme(address: str) -> str:
    if not (address := address.strip()).lower().startswith(("http://", "https://")):
        raise ValueError('it must begin with http:// or https://, as in "http://localhost:8000/v1"')
    return address


class ConfigError(ValueError):
    """The configuration, or a handler that it names, cannot be used."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class AgentsConfig(Section):
    runtime: RuntimeName | None = None  # kernel where the system can confine one, else sandbox
    action: Literal["tool", "fence"] | None = None  # tool, but fence with the short prompt
    prompt: Literal["full", "short"] | None = None  # full, but short for a local model or a small context window
    sub_model: str | None = None
    max_depth: Count = 2
    max_live: Positive = 64
    max_turns: Positive = 30
    cell_timeout_s: Amount = 300
    memory_mb: Positive = 2048
    scratch_mb: Positive = 1024
    saved_mb: Count = 512
    saved_files_mb: Count = 100
    max_model_calls_in_flight: Positive = 64
    max_output_chars: Positive = 8000
    read: list[Location] = []
    write: list[Location] = []
    network: bool = False
    imports: list[Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]] | None = None  # None: see runtimes/libraries.py
    grants: list[str] = []
    templates: Location | None = None


class BudgetConfig(Section):
    calls: Count = 10_000
    tokens: Count | None = None
    usd: Annotated[float, Field(ge=0)] | None = None
    seconds: Amount | None = None


class Price(Section):
    """Dollars per million tokens."""

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]
    cache_read: Annotated[float, Field(ge=0)] | None = None  # as `input`
    cache_write: Annotated[float, Field(ge=0)] | None = None  # 1.25 times `input`


class NamedModel(Section):
    """A model with settings of its own. Those that it leaves out are the `[models]` section's."""

    model: str
    base_url: Annotated[str, AfterValidator(_with_scheme)] | None = None
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    temperature: float | None = None
    thinking: bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    max_output_tokens: Positive | None = None
    context_tokens: Positive | None = None
    images: bool | None = None
    max_in_flight: Positive | None = None
    price: Price | None = None


class ModelsConfig(Section):
    allowed: list[str] = []
    named: dict[Annotated[str, Field(pattern=r"^[^:\s]+$")], NamedModel] = {}
    prices: dict[str, Price] = {}
    replay_cache: bool = False
    max_output_tokens: Positive | None = None
    context_tokens: Positive | None = None
    temperature: float | None = None
    images: bool = True
    retries: Count = 3
    timeout_s: Amount = 600
    patience_s: Amount = 900


class ApprovalConfig(Section):
    expires_s: Amount = 600


class ChatConfig(Section):
    approve: bool = True


class FeaturesConfig(Section):
    goals: bool = True
    compact: bool = True
    refine: bool = False
    heartbeats: bool = False
    messages: bool = True
    observe: bool = True


class WorkspaceConfig(Section):
    source: Location | None = None
    disposition: Literal["export_on_success", "export_on_response", "discard"] = "export_on_success"
    max_mb: Amount = 512
    max_files: Positive = 20_000
    publish_to: Location | None = None

    def exceeded(self) -> HostError:
        return HostError(
            f"the files are past the limits of {self.max_mb:g} MB (sandbox.workspace.max_mb), "
            f"{self.max_files:,} entries (max_files), 64 nested folders or about 200 open at once",
            "disk_limit",
        )


class SandboxConfig(Section):
    timeout_s: Amount = 20
    memory_mb: Annotated[int, Field(ge=32, le=4096)] = 512
    max_calls: Count = 10_000
    max_request_mb: Amount = 64
    max_output_mb: Amount = 1
    max_result_mb: Annotated[float, Field(ge=1, le=1024)] = 64
    max_parallel: Positive = 128
    grants: list[str] = []
    packages: list[str] = []
    observation: Literal["off", "best_effort", "required"] = "off"
    native: bool = False
    workspace: WorkspaceConfig | None = None

    @property
    def files(self) -> WorkspaceConfig:
        """The limits on /tmp and /workspace together, which hold with no workspace too."""
        return self.workspace or WorkspaceConfig()


class ClusterConfig(Section):
    ray_address: str | None = None


class TelemetryConfig(Section):
    spans: Literal["off", "otlp", "global"] = "off"


class Config(Section):
    # Defaults need no validator, and building those is a tenth of the time of a short command.
    model: str | None = None
    handlers: list[str] = []
    skills: list[Location] = []
    agents: AgentsConfig = Field(default_factory=AgentsConfig.model_construct)
    budget: BudgetConfig = Field(default_factory=BudgetConfig.model_construct)
    models: ModelsConfig = Field(default_factory=ModelsConfig.model_construct)
    approval: ApprovalConfig = Field(default_factory=ApprovalConfig.model_construct)
    chat: ChatConfig = Field(default_factory=ChatConfig.model_construct)
    features: FeaturesConfig = Field(default_factory=FeaturesConfig.model_construct)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig.model_construct)
    mcp: Annotated[dict[Annotated[str, Field(min_length=1)], McpServerConfig], BeforeValidator(unwrapped)] = {}
    mcp_config: McpSource | list[McpSource] = []
    cluster: ClusterConfig = Field(default_factory=ClusterConfig.model_construct)
    telemetry: TelemetryConfig = Field(default_factory=TelemetryConfig.model_construct)

    def take_over(self, new: "Config") -> None:
        """Become `new`. The host's parts hold this object and two of its sections, so those change in place."""
        vars(self.agents).update(vars(new.agents))
        vars(self.models).update(vars(new.models))
        vars(self).update(vars(new), agents=self.agents, models=self.models)


S = TypeVar("S", bound=BaseModel)


def validated(section: type[S], settings: object, origin: str = "the configuration") -> S:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        # The values stay out of the message: one may be a token.
        problems = (
            f"{'.'.join(map(str, item['loc']))}: "
            + (
                _unknown(item["loc"])
                if item["type"] == "extra_forbidden"
                else item["msg"].removeprefix("Value error, ")
            )
            for item in error.errors()
        )
        raise ConfigError(f"{origin} is not valid: {'; '.join(problems)}") from None


def _unknown(place: tuple[int | str, ...]) -> str:
    from difflib import get_close_matches

    key = str(place[-1])
    if len(place) > 1 and key in Config.model_fields:
        return f"no such setting (`{key}` belongs above the first [section])"
    if place in (("mcpServers",), ("mcp_servers",)):
        return "no such setting (write [mcp.NAME], with the same keys)"
    sections: list[type[BaseModel]] = [*Section.__subclasses__(), McpServerConfig]
    names = {name for section in sections for name in section.model_fields} - {key}
    return "no such setting" + "".join(f" (is it `{name}`?)" for name in get_close_matches(key, names, 1, 0.8))
