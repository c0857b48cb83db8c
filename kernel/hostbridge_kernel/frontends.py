"""The frontends that can be asked a question, each reached through a cell that it has sent."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from hostbridge_protocol.text import one_line, plain

# The answer with which a box closes itself. It never counts as one.
WITHDRAWN = "(no longer asked)"

# Jupyter's protocol cannot take a question back, and JupyterLab runs no cell while it shows one.
_CLOSE_BOX = """
Promise.resolve().then(() => {
  const open = ".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) .jp-Stdin-input";
  const box = element.closest(".jp-OutputArea")?.querySelector(open), focused = document.activeElement;
  if (!box) return;
  box.value = "ANSWER";
  box.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", bubbles: false}));
  if (focused !== box) setTimeout(() => focused.focus());
});
""".replace("ANSWER", WITHDRAWN)


@dataclass(eq=False)
class Frontend:
    ident: list[bytes]
    request: dict[str, Any]
    stood_in: bool = False  # it was asked while its cell was still queued

    @property
    def notebook_cell(self) -> str | None:
        """A console names none. It can neither redraw an output nor run a script."""
        cell_id: str | None = self.request["metadata"].get("cellId")
        return cell_id

    def replaces(self, running: "Frontend") -> bool:
        """Whether this queued cell shows that nobody may see the running one: its page was reloaded, or it was run
        again, which discards the first run's outputs."""
        mine, theirs = self.request["header"], running.request["header"]
        if mine.get("subshell_id") != theirs.get("subshell_id"):
            return False
        is_rerun = self.notebook_cell is not None and self.notebook_cell == running.notebook_cell
        return is_rerun or mine["session"] != theirs["session"]


class Frontends:
    def __init__(self, session: Any, iopub: Any) -> None:
        self._session = session
        self._send = session.send  # as it is before `--here` can divert a cell's outputs to its agent
        self._iopub = iopub
        self._queued: dict[str, Frontend] = {}

    def arrived(self, frames: list[Any]) -> None:
        """On the shell channel's thread, which hears of a cell while another is still running."""
        with contextlib.suppress(ValueError, TypeError, LookupError):  # ipykernel reports what is malformed
            ident, parts = self._session.feed_identities(frames, copy=False)
            request = self._session.deserialize(parts, content=False, copy=False)
            if request["msg_type"] == "execute_request":
                content = self._session.unpack(request["content"])
                if content.get("allow_stdin") and not content.get("silent"):
                    self._queued[request["msg_id"]] = Frontend(ident, request)

    def dequeued(self, request: dict[str, Any]) -> Frontend | None:
        return self._queued.pop(request.get("msg_id", ""), None)

    def in_place_of(self, running: Frontend) -> Frontend:
        """The first queued cell of the newest page, if that page cannot see `running`."""
        for queued in list(self._queued.values()):
            if queued.replaces(running):
                running = queued
        return running

    def tell_the_stand_in(self, ended: Frontend, reply: dict[str, Any]) -> None:
        """Whoever answered for a cell that they cannot see should learn how it ended."""
        if (other := self.in_place_of(ended)) is not ended and other.stood_in:
            error = ": ".join(filter(None, [reply.get("ename"), reply.get("evalue")]))
            how = "with no error" if reply["status"] == "ok" else f"with {one_line(error, 500) or 'an error'}"
            self.show(other, {"text/plain": plain(f"The earlier cell has ended {how}\n")})

    def show(self, frontend: Frontend, bundle: dict[str, str]) -> str:
        """Returns the display's id."""
        self._publish(frontend, "display_data", bundle, display_id := os.urandom(12).hex())
        return display_id

    def redraw(self, frontend: Frontend, display_id: str, text: str) -> None:
        self._publish(frontend, "update_display_data", {"text/plain": text}, display_id)

    def close_box(self, frontend: Frontend) -> None:
        """The script is gone again before the notebook can be saved."""
        self.redraw(frontend, self.show(frontend, {"application/javascript": _CLOSE_BOX, "text/plain": ""}), "")

    def _publish(self, frontend: Frontend, kind: str, bundle: dict[str, str], display_id: str) -> None:
        content = {"data": bundle, "metadata": {}, "transient": {"display_id": display_id}}
        self._send(self._iopub, kind, content, frontend.request)
