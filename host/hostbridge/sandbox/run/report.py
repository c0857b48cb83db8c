"""Stage 5 of a Run: what a guest may say about itself, which is its result or its error and nothing else."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hostbridge_protocol import values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import ForeignCode
from hostbridge_protocol.runs import RunError

from ...broker.signatures import explain

# A guest's own error may carry the code of a failed host call, but none that speaks for the host's stages.
_HOST_CODES = {"trap", "worker_lost", "cleanup_failed", "evidence_failed", "publish_failed", "start_failed"}
_Text = Annotated[str, Field(max_length=50_000)]


class _GuestError(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    code: Annotated[str, Field(max_length=100)]
    message: _Text
    type: _Text
    traceback: _Text


def read_report(data: Envelope) -> tuple[Any, RunError | None]:
    if data.keys() == {"result"}:
        try:
            values.pack(data)  # 1e999 is JSON, and reads as infinity
        except values.UnsendableError as error:
            return None, RunError("invalid_result", str(error))
        return data["result"], None
    if data.keys() != {"error"}:
        fields = ", ".join(sorted(data)[:10])[:500]
        return None, RunError("invalid_response", f"a guest may report only a result or an error, not: {fields}")
    try:
        reported = _GuestError.model_validate(data["error"])
    except ValidationError as error:
        return None, RunError("invalid_response", f"the guest's error is malformed: {explain(error.errors())}")
    code = "exception" if reported.code in _HOST_CODES else reported.code
    return None, RunError(ForeignCode(code), reported.message, reported.type, reported.traceback)
