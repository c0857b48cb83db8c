"""What executing a cell comes to, in any runtime."""

from dataclasses import dataclass, field
from typing import Any, Literal

from hostbridge_protocol.keeping import MOST_CHANGED
from hostbridge_protocol.pictures import media_type
from hostbridge_protocol.text import MAX_STREAM_CHARS, HeadAndTail, clip, plain
from hostbridge_protocol.views.agents import output_text

MAX_DISPLAY_BYTES = 64 << 20
_OUTPUT_OVERHEAD = 1024  # what even an empty output takes in memory

CellStatus = Literal["ok", "error", "timeout", "interrupted", "died"]
Output = dict[str, Any]


class ImageBytes(bytes):
    @property
    def media_type(self) -> str | None:
        return media_type(self)


@dataclass
class CellError:
    type: str
    message: str
    traceback: str = ""


@dataclass
class Cell:
    """`outputs` are in the notebook format. `lost_state` is true if the runtime's variables are gone."""

    status: CellStatus = "ok"
    outputs: list[Output] = field(default_factory=list)
    error: CellError | None = None
    lost_state: bool = False
    files: list[str] = field(default_factory=list)  #: of a confined runtime's working folder: made or changed by it
    # The rest is for an interpreter's cells.
    images: list[ImageBytes] = field(default_factory=list, repr=False)
    report: str = field(default="", repr=False)  #: all that a model should be told of it
    finished: bool = False  #: it ended in `finish(answer)`
    answer: Any = None

    @property
    def stdout(self) -> str:
        """What it printed."""
        return "".join(output["text"] for output in self.outputs if output.get("name") == "stdout")

    @property
    def stderr(self) -> str:
        """What it wrote to standard error."""
        return "".join(output["text"] for output in self.outputs if output.get("name") == "stderr")

    @property
    def text(self) -> str:
        """The value of the last expression, as its repr; empty if there was none."""
        results = (output for output in self.outputs if output["output_type"] == "execute_result")
        return "\n".join(map(output_text, results))

    def transcript(self) -> str:
        """Every output in order, as plain text."""
        text = ""
        for output in self.outputs:
            is_stream = output["output_type"] == "stream"
            text += output_text(output) if is_stream else "\n" * (text[-1:] not in "\n") + output_text(output) + "\n"
        return plain(text)

    def note_files(self, names: object) -> None:
        """As a runtime has reported them."""
        if isinstance(names, list):
            self.files = [name for name in names[:MOST_CHANGED] if isinstance(name, str) and len(name) < 4096]

    def fail(self, status: CellStatus, kind: str, message: str, traceback: str = "") -> None:
        """For a runtime: end it with that status, and add the error to its outputs."""
        self.status, self.error = status, CellError(kind, message, traceback)
        lines = (traceback or f"{kind}: {message}").splitlines()
        self.outputs.append({"output_type": "error", "ename": kind, "evalue": message, "traceback": lines})


class Collector:
    """Gathers a cell's outputs within fixed bounds, from a runtime that may send anything."""

    def __init__(self) -> None:
        self._outputs: list[Output] = []
        self._pieces: list[str] = []  # of the stream output at the end of the list
        # A little more than a kernel's own cap, so that text cut there is not cut again.
        self._streams = {name: HeadAndTail(MAX_STREAM_CHARS + 1024) for name in ("stdout", "stderr")}
        self._late: dict[str, list[str]] = {name: [] for name in self._streams}  # text that came with no room left
        self._displays: dict[str, list[Output]] = {}
        self._display_sizes: dict[str, int] = {}
        self._failed = False
        self._room = MAX_DISPLAY_BYTES
        self._dropped = 0
        self._clear_next = False

    def stream(self, name: str, text: str) -> None:
        self._write(name, self._streams[name].feed(text))

    def message(self, kind: str, content: dict[str, Any], size: int) -> None:
        """Take one IOPub message. A malformed one raises LookupError, TypeError or AttributeError."""
        if kind == "stream":
            self.stream(content["name"], str(content["text"]))
        elif kind == "clear_output":
            self._clear_next = True
            if not content.get("wait"):
                self._clear()
        elif kind == "error":
            fields: Output = {key: clip(str(content[key]), MAX_STREAM_CHARS) for key in ("ename", "evalue")}
            error = {"output_type": kind, **fields, "traceback": list(map(str, content["traceback"]))}
            self._add(error, size, always=not self._failed)  # a flood of displays must not hide why the cell failed
            self._failed = True
        elif kind in ("execute_result", "display_data", "update_display_data"):
            fields = {key: {**content.get(key, {})} for key in ("data", "metadata")}
            display_id = (content.get("transient") or {}).get("display_id")
            if display_id in self._displays:
                self._update(display_id, fields, size)
            if kind != "update_display_data":
                output = {"output_type": kind, **fields}
                if kind == "execute_result":
                    output["execution_count"] = content.get("execution_count")
                if self._add(output, size) and display_id:
                    self._displays.setdefault(display_id, []).append(output)
                    self._display_sizes[display_id] = size

    def so_far(self) -> list[Output]:
        """For a display of a cell that is still running."""
        if not self._pieces:
            return list(self._outputs)
        self._pieces = ["".join(self._pieces)]
        return [*self._outputs[:-1], {**self._outputs[-1], "text": self._pieces[0]}]

    def finish(self) -> list[Output]:
        self._clear_next = False
        for name, stream in self._streams.items():
            self._write(name, "".join(self._late[name]) + stream.tail(), always=True)
        if self._dropped:
            self._write("stderr", f"[... {self._dropped:,} outputs cut ...]\n", always=True)
        self._join()
        return self._outputs

    def _write(self, name: str, text: str, always: bool = False) -> None:
        if not text:
            return
        if self._clear_next:
            self._clear()
        if not self._pieces or self._outputs[-1]["name"] != name:
            if not always and (self._late[name] or self._room < _OUTPUT_OVERHEAD):
                self._late[name].append(text)
                return
            self._add({"output_type": "stream", "name": name, "text": ""}, 0, always=True)
        self._pieces.append(text)

    def _add(self, output: Output, size: int, always: bool = False) -> bool:
        if self._clear_next:
            self._clear()
        if not self._take(size + _OUTPUT_OVERHEAD, always):
            return False
        self._join()
        self._outputs.append(output)
        return True

    def _update(self, display_id: str, fields: Output, size: int) -> None:
        shown = self._displays[display_id]
        if self._take((size - self._display_sizes[display_id]) * len(shown)):
            self._display_sizes[display_id] = size
            for output in shown:
                output.update(fields)

    def _take(self, size: int, always: bool = False) -> bool:
        if size > max(self._room, 0) and not always:
            self._dropped += 1
            return False
        self._room -= size
        return True

    def _join(self) -> None:
        if self._pieces:
            self._outputs[-1]["text"], self._pieces = "".join(self._pieces), []

    def _clear(self) -> None:
        self._outputs, self._pieces, self._displays, self._display_sizes = [], [], {}, {}
        self._late = {name: [] for name in self._streams}
        self._room, self._clear_next = MAX_DISPLAY_BYTES, False
