"""Stage 1 of a Run: decide, before any guest exists, whether the request may start."""

import sys
from typing import Annotated, Any, Literal, NamedTuple

import jiter
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError

from ...broker.signatures import explain
from ...config import MB, SandboxConfig
from ...processes import confinement
from ...processes.schemas import SchemaChecker

Requirement = Literal[
    "browser_runtime",
    "daemon",
    "dynamic_package_install",
    "native_extension",
    "native_threads",
    "posix",
    "shell",
    "subprocess",
]
_NATIVE_MEETS = {"native_extension", "native_threads", "posix", "shell", "subprocess"}


class RunRequest(BaseModel):
    """All that a caller may say. No field carries a credential, mount, grant or budget."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    code: str
    run_id: Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f\x7f]+$")] | None = None
    inputs: Any = None
    output_schema: dict[str, Any] | bool | None = None
    requirements: list[Requirement] | None = None
    image: str | None = None


class Admitted(NamedTuple):
    request: RunRequest
    packed: values.Packed  # the guest's first message
    native: bool


def too_large(config: SandboxConfig) -> HostError:
    return HostError(f"the request is larger than sandbox.max_request_mb ({config.max_request_mb:g})", "too_large")


def max_request_bytes(config: SandboxConfig) -> int:
    return int(config.max_request_mb * MB)


def decode(data: bytes, config: SandboxConfig) -> Any:
    """A request as a file holds it."""
    if len(data) > max_request_bytes(config):
        raise too_large(config)
    try:
        text = data.decode("utf-8-sig")
        return jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True)
    except UnicodeDecodeError:
        raise HostError("the request is not UTF-8 text; save it as UTF-8", "invalid_request") from None
    except ValueError as error:
        raise HostError(f"the request is not valid JSON: {error}", "invalid_request") from None


def parse(raw: Any) -> RunRequest:
    if not isinstance(raw, dict):
        raise HostError('a request is an object such as {"code": "41 + 1"}', "invalid_request")
    try:
        return RunRequest.model_validate(raw)
    except ValidationError as error:
        raise HostError(explain(error.errors()), "invalid_request") from None


async def admit(
    request: RunRequest, config: SandboxConfig, schemas: SchemaChecker, directions: dict[str, Any]
) -> Admitted:
    """`directions` are the host's own fields in the guest's first message."""
    inputs = request.inputs
    if inputs is not None or request.image is None:  # else those of the image's setup stay
        directions = {"inputs": {} if inputs is None else inputs, **directions}
    try:
        packed = values.pack({"code": request.code, **directions})
    except values.UnsendableError as error:
        raise HostError(str(error), "invalid_request") from None
    if values.size(packed) > max_request_bytes(config):
        raise too_large(config)
    if packed[0].count(b"[") + packed[0].count(b"{") > values.MAX_DEPTH and _too_deep(inputs):
        raise HostError(f"inputs are nested more than {values.MAX_DEPTH} deep", "too_large")
    if request.output_schema is not None and (problem := await schemas.check_schema(request.output_schema)):
        raise HostError(f"output_schema is not usable: {problem}", "invalid_schema")
    wanted = set(request.requirements or ())
    if unmet := wanted - (_NATIVE_MEETS if config.native else set()):
        hint = "; the host's sandbox.native setting would" if unmet <= _NATIVE_MEETS else ""
        raise HostError(f"the sandbox does not offer {', '.join(sorted(unmet))}{hint}", "unsupported")
    if wanted and (reason := "an image is a guest's" if request.image else confinement.why_not()):
        raise HostError(f"the native backend cannot run this: {reason}", "unsupported")
    if directions["mode"] == "setup" and sys.platform != "linux":
        raise HostError("prepared images need Linux", "unsupported")
    return Admitted(request, packed, native=bool(wanted))


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(values.MAX_DEPTH):
        level = [
            item
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, (dict, list, tuple))
        ]
        if not level:
            return False
    return True
