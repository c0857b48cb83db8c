"""The `sandbox` runtime: a guest that lives as long as its agent."""

import contextlib
import functools

from hostbridge_protocol import pictures, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..broker.port import Port
from ..config import MB
from ..records.cells import Cell, CellStatus, Collector
from ..sandbox.backend import Guest, GuestSpec, MachineLostError
from ..sandbox.run.report import read_report
from ..sandbox.run.service import Sandboxes
from ..util.progress import show_step
from .runtime import RuntimeLostError, RuntimeSpec

_IMAGE_BYTES = 32 << 20
_show_once = functools.cache(show_step)  # all the children of a map wait for the same build


class GuestRuntime:
    def __init__(self, sandboxes: Sandboxes, cell_timeout_s: float) -> None:
        self.alive = True
        self.holds_anything = self.awaits_a_build = False
        self._sandboxes = sandboxes
        self._cell_timeout_s = cell_timeout_s
        self._guest: Guest | None = None
        self._port: Port | None = None
        self._stopped_as: CellStatus | None = None
        self._count = 0

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        backend = self._sandboxes.backends.choose(native=False)
        await backend.prepare(self._on_build_step)
        self.awaits_a_build = False
        image = self._sandboxes.images.find(spec.image) if spec.image else None
        self._guest, self._port = await backend.acquire(GuestSpec(image=image, cell_s=self._cell_timeout_s)), port
        image_bytes = min(int(self._sandboxes.config.max_result_mb * MB) // 2, _IMAGE_BYTES)
        cell = await self._run({"mode": "agent", "image_bytes": image_bytes, **spec._asdict()})
        if cell.error:
            problem = f"{cell.error.type}: {cell.error.message}"
            raise HostError(f"the guest could not take its context ({problem}); see sandbox.memory_mb", "start_failed")

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        self._count += 1
        return await self._run({"mode": "cell", "code": code}, outputs)

    async def operate(self, request: Envelope) -> Envelope:
        assert self._guest and self._port
        packed = values.pack({"mode": "operation", **request})
        try:
            return await self._guest.execute(packed, self._port, lambda name, text: None, last=False)
        except HostError as loss:
            self.alive = False
            cause = "an operation on them would not stop, so it was killed" if self._stopped_as else loss
            raise RuntimeLostError(f"the guest and its variables are gone: {cause}") from None

    async def time_out(self, status: CellStatus = "timeout") -> None:
        """A guest cannot be interrupted, only ended."""
        self._stopped_as = status
        await self.close()

    async def close(self) -> None:
        self.alive = False
        if self._guest:
            await self._guest.close()

    def _on_build_step(self, step: str) -> None:
        self.awaits_a_build = True
        _show_once(step)

    async def _run(self, request: dict[str, object], outputs: Collector | None = None) -> Cell:
        assert self._guest and self._port
        outputs = outputs or Collector()
        try:
            report = await self._guest.execute(values.pack(request), self._port, outputs.stream, last=False)
        except MachineLostError:
            raise
        except HostError as loss:
            self.alive = False
            cell = Cell(outputs=outputs.finish(), lost_state=True)
            stopped = self._stopped_as or ("timeout" if loss.code == "timeout" else None)
            cause = "the cell would not stop, so it was killed" if stopped else loss
            cell.fail(stopped or "died", "GuestDied", f"the guest and its variables are gone: {cause}")
            return cell
        with contextlib.suppress(TypeError, AttributeError):
            for bundle in report.pop("displays", ()):
                data = {kind: str(bundle.get(kind)) for kind in ("text/plain", *pictures.TYPES) if kind in bundle}
                outputs.message("display_data", {"data": data}, sum(map(len, data.values())))
        cell = Cell(outputs=outputs.finish())
        self.holds_anything = bool(report.pop("holds_anything", True))
        cell.note_files(report.pop("files", None))
        result, error = read_report(report)
        if error:
            cell.fail("error", error.type or error.code, error.message, error.traceback or "")
        elif result is not None:
            shown = {
                "data": {"text/plain": clip(str(result), 1 << 20)},
                "metadata": {},
                "execution_count": self._count,
            }
            cell.outputs.append({"output_type": "execute_result", **shown})
        return cell
