"""Joins a Ray cluster, and places each guest and kernel on the node that has the fewest."""

import asyncio
import os
import threading
from functools import partial
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError, describe

from ..config import Config, ConfigError, RuntimeName, WorkspaceConfig
from ..processes.confinement import Policy
from ..runtimes.runtime import Runtime, Runtimes
from ..sandbox.backend import Backend, Guest, GuestSpec, OnStep, Prepared
from ..sandbox.run.service import Backends
from ..sandbox.wasm import artifact
from ..util import paths
from ..util.threads import in_thread
from . import archives

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
except ImportError:
    raise ConfigError('cluster.ray_address needs the `ray` extra; in the checkout, run pip install ".[ray]"') from None

from .node import Node
from .remote import RemoteGuest, RemoteKernel, RemoteNode

_ARTIFACT_LIMITS = WorkspaceConfig(max_mb=1000, max_files=1_000_000)
_joining = threading.Lock()


class Cluster(Backends):
    """The host's own pool runs no guest. It builds the artifact and lends its folder for workspaces and images."""

    def __init__(self, config: Config, policy: Policy) -> None:
        super().__init__(config.sandbox)
        assert config.cluster.ray_address is not None
        self._address = config.cluster.ray_address
        self.limits = config.sandbox.files
        self._packages = config.sandbox.packages
        # The nodes are told the limits, and no path of the host's but those granted to agents.
        bare = {"max_mb": self.limits.max_mb, "max_files": self.limits.max_files}
        self._settings = {
            "sandbox": config.sandbox.model_dump(mode="json") | {"workspace": bare},
            "policy": policy._asdict(),
            "imports": config.agents.imports,
        }
        self._nodes: list[RemoteNode] = []
        self._finding = asyncio.Lock()

    def choose(self, native: bool) -> Backend:
        return _OnNodes(self, native)

    def runtimes(self, local: Runtimes) -> Runtimes:
        return _RuntimesOnNodes(self, local)

    async def place(self) -> RemoteNode:
        async with self._finding:
            if all(node.peer.lost for node in self._nodes):
                try:
                    found = await in_thread(partial(_join, self._address))
                    self._nodes = await asyncio.gather(*map(self._open, found))
                except Exception as error:
                    raise HostError(f"cannot use the Ray cluster: {describe(error)}", "start_failed") from error
            if not self._nodes:
                raise HostError("the Ray cluster has no live node with a CPU", "start_failed")
        self._nodes.append(self._nodes.pop(0))  # so that equals take turns
        return min((node for node in self._nodes if not node.peer.lost), key=lambda node: len(node.ports))

    async def supply(self, node: RemoteNode) -> None:
        """Send the artifact to a node that lacks it and can use it."""

        async def send() -> None:
            folder = await in_thread(partial(artifact.locate, paths.cache(), self._packages))
            if folder.name == node.lacks:
                await node.peer.ask(
                    "install", archive=await in_thread(partial(archives.pack, folder, _ARTIFACT_LIMITS))
                )

        if node.lacks:
            await node.send_once(node.lacks, send)

    async def close(self) -> None:
        await asyncio.gather(*(node.close() for node in self._nodes))
        await super().close()

    async def _open(self, node_id: str) -> RemoteNode:
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
        # Ray's retries would run a Run's code, and so its writes, a second time.
        options: dict[str, Any] = {"max_restarts": 0, "max_task_retries": 0, "num_cpus": 0, "scheduling_strategy": here}
        actor = ray.remote(**options)(Node).remote()
        return RemoteNode(node_id, actor, await actor.open.remote(self._settings))


class _OnNodes(NamedTuple):
    cluster: Cluster
    native: bool

    async def prepare(self, on_step: OnStep | None = None) -> Prepared:
        return await self.cluster.pool.prepare(on_step)

    async def acquire(self, spec: GuestSpec) -> Guest:
        node = await self.cluster.place()
        guest = RemoteGuest(node, self.cluster.limits)
        await guest.open(spec, self.native, self.cluster.supply)
        return guest

    async def close(self) -> None:
        """The cluster closes its nodes."""


class _RuntimesOnNodes(NamedTuple):
    cluster: Cluster
    local: Runtimes  # its sandbox runtime takes its guests from the cluster already

    def new(self, name: RuntimeName) -> Runtime:
        return RemoteKernel(self.cluster.place) if name == "kernel" else self.local.new(name)

    def prepare(self, name: RuntimeName) -> None:
        """Each node keeps a kernel ready once it has run one."""

    async def close(self) -> None:
        await self.local.close()


def _join(address: str) -> list[str]:
    """Ray allows a process one connection, which then lasts until the process ends."""
    with _joining:
        if not ray.is_initialized():
            # A cluster of one's own needs loopback only; Ray would swap 127.0.0.1 for the outward address.
            own = {"include_dashboard": False, "_node_ip_address": "127.0.0.2"} if address == "local" else {}
            ray.init(address, log_to_driver=False, logging_level="ERROR", **own)
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
