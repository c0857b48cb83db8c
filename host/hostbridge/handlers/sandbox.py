"""`sandbox.*`: Runs, for a person's or an agent's cells."""

from typing import Any

from hostbridge_protocol.runs import RunResponse

from ..agents.family import Family
from ..config import SandboxConfig
from ..context import Context
from ..plan import granted
from ..sandbox.admission import RunRequest
from ..signatures import OpenSignature
from ..table import Handler


class Runs(Family):
    def handlers(self) -> list[Handler]:
        # Admission checks the request, so that a bad one comes back as a `rejected` response.
        signature = OpenSignature(RunRequest, RunResponse)
        description = "Run untrusted Python in a fresh guest. Every outcome is a RunResponse."
        return [Handler("sandbox.run", self.run, signature, description, timeout_s=None)]

    async def run(self, payload: dict[str, Any], ctx: Context) -> dict[str, Any]:
        response = await self.host.sandboxes.run(
            payload,
            ctx.broker,
            config=self._limits(ctx),
            clock=ctx.clock,
            depth=self.caller(ctx).depth,
            on_output=lambda name, text: ctx.emit("output", name=name, text=text),
            on_step=lambda message: ctx.emit("step", message=message),
        )
        if ctx.broker.delegated:
            _hide_host_paths(response)
        return response.to_dict()

    def _limits(self, ctx: Context) -> SandboxConfig:
        """An agent's Runs get the workspace's source and the native backend only by a grant."""
        config, grants = self.host.config.sandbox, self.host.config.agents.grants
        if not ctx.broker.delegated:
            return config
        workspace = config.workspace
        if workspace and not granted("sandbox.workspace", grants):
            workspace = workspace.model_copy(update={"source": None, "disposition": "discard"})
        native = config.native and granted("sandbox.native", grants)
        return config.model_copy(update={"workspace": workspace, "native": native})


def _hide_host_paths(response: RunResponse) -> None:
    if response.workspace and response.workspace.capsule:
        response.workspace.capsule = response.workspace.capsule.rpartition("/")[2]
    if response.execution_ref:
        response.execution_ref.pop("event_log", None)
