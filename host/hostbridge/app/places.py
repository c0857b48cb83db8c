"""Where a host's agents and Runs get their processes, as the configuration in force has it."""

from typing import Any

from hostbridge_protocol.runs import RuntimeName

from ..config import Config
from ..processes import recipes
from ..processes.confinement import Policy
from ..processes.schemas import SchemaChecker
from ..processes.template import ForkTemplate
from ..runtimes.libraries import Libraries
from ..runtimes.local import Lend, LocalRuntimes
from ..runtimes.runtime import Runtime, Runtimes
from ..sandbox.run.service import Backends, Sandboxes
from ..util.tasks import close_all

# Each Run reads these for itself, so the workers that are waiting suit any value.
_OF_A_RUN = {"grants", "max_calls", "max_request_mb", "max_output_mb", "max_parallel", "observation", "native"}


class Places:
    """What a new configuration replaces stays open until the end, for the work that began there."""

    def __init__(self, config: Config, policy: Policy, schemas: SchemaChecker, lend: Lend | None) -> None:
        self.kernel_template = ForkTemplate(recipes.kernels())
        self._templates: dict[tuple[str, ...], ForkTemplate] = {(): self.kernel_template}  # by `agents.imports`
        self._lend = lend
        self._replaced: list[Backends] = []
        self._runtimes: list[Runtimes] = []
        self._for_guests, self._for_agents = _needs(config, policy)
        self.sandboxes = Sandboxes(config.sandbox, schemas, _backends(config, policy))
        self._add_runtimes(config, policy)

    def configure(self, config: Config, policy: Policy) -> None:
        for_guests, for_agents = _needs(config, policy)
        backends = self.sandboxes.backends if for_guests == self._for_guests else _backends(config, policy)
        if backends is not self.sandboxes.backends:
            self._replaced.append(self.sandboxes.backends)
        self.sandboxes.configure(config.sandbox, backends)
        if for_agents != self._for_agents:
            self._add_runtimes(config, policy)
        self._for_guests, self._for_agents = for_guests, for_agents

    def new(self, name: RuntimeName) -> Runtime:
        return self._runtimes[-1].new(name)

    def prepare(self, name: RuntimeName) -> None:
        self._runtimes[-1].prepare(name)

    async def close(self) -> None:
        """The runtimes that are kept ready. Runs, and the templates, are needed for longer."""
        await close_all(*self._runtimes)

    async def close_the_rest(self) -> None:
        await close_all(*self._templates.values(), *self._replaced, self.sandboxes)

    def _add_runtimes(self, config: Config, policy: Policy) -> None:
        if (imports := tuple(config.agents.imports or ())) not in self._templates:
            self._templates[imports] = ForkTemplate(recipes.kernels(list(imports)))
        libraries = Libraries() if config.agents.imports is None else None
        local = LocalRuntimes(
            self._templates[imports], policy, self.sandboxes, config.agents.cell_timeout_s, self._lend, libraries
        )
        backends: Any = self.sandboxes.backends
        self._runtimes.append(backends.runtimes(local) if config.cluster.ray_address else local)


def _needs(config: Config, policy: Policy) -> tuple[object, object]:
    """What the guests' workers, and what the agents' runtimes, were made for."""
    for_guests: Any = config.sandbox.model_dump(exclude=_OF_A_RUN)
    for_agents: Any = policy, config.agents.imports, config.agents.cell_timeout_s
    if address := config.cluster.ray_address:  # its nodes are told everything once
        for_guests = for_agents = address, config.sandbox, for_agents
    return for_guests, for_agents


def _backends(config: Config, policy: Policy) -> Backends:
    if not config.cluster.ray_address:
        return Backends(config.sandbox)
    from ..cluster.placement import Cluster

    return Cluster(config, policy)
