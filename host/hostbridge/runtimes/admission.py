"""Which runtime a caller may have on this machine."""

from typing import NamedTuple

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RuntimeName

from ..config import AgentsConfig
from ..processes import confinement
from ..sandbox.run.images import Images


class RuntimeAdmission(NamedTuple):
    config: AgentsConfig
    images: Images

    def default(self) -> RuntimeName:
        return self.config.runtime or ("sandbox" if confinement.why_not() else "kernel")

    def admit(self, wanted: RuntimeName | None, image: str | None = None, sandboxed: bool = False) -> RuntimeName:
        """`sandboxed` says that the caller is itself in a guest, and so may not get out of one."""
        name = wanted or ("sandbox" if sandboxed or image else self.default())
        if image and (name == "kernel" or not self.images.find(image)):
            raise HostError('an image needs runtime="sandbox"', "invalid_arguments")
        if name == "kernel" and sandboxed:
            raise HostError("sandboxed code can start only sandbox agents", "denied")
        if name == "kernel" and (reason := confinement.why_not()):
            raise HostError(f'the kernel runtime is not available: {reason}. Use runtime="sandbox"', "not_available")
        return name
