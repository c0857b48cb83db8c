"""An answer for a terminal, a page or a JSON file, whatever its type."""

import datetime as dt
import itertools
import json
import math
import sys
from typing import Any

from hostbridge_protocol import contexts, values
from hostbridge_protocol.data import arrays, reading
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.previews import is_dataframe
from hostbridge_protocol.text import clip

from ..records.rows import AgentRow
from ..store import locks
from ..store.history import History

_MOST_BYTES = 1 << 20  # of a stored answer that a report spells out


def as_text(answer: Any) -> str:
    """A table is CSV, a text or a single date, number or path stands bare, and the rest is JSON."""
    if is_dataframe(answer):
        frame = answer.to_frame() if answer.ndim == 1 else answer
        return str(frame.to_csv(index=_has_labels(frame), lineterminator="\n")).removesuffix("\n")
    plain = as_json(answer)
    return plain if isinstance(plain, str) else values.printable(plain)


def as_json(value: Any) -> Any:
    """Strict JSON plus bytes. This loses types, as `context` and `finish` do not."""
    if isinstance(value, float) and not math.isfinite(value):
        return values.printable(value)
    if isinstance(value, int) and value.bit_length() > 14_000:
        return hex(value)
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, dict):
        keyed = {key if isinstance(key, str) else as_text(key): as_json(item) for key, item in value.items()}
        return keyed if len(keyed) == len(value) else as_json(list(value.items()))
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, set | frozenset):
        return list(map(as_json, _sorted(value)))
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.number | numpy.bool_):
        return str(value) if (item := arrays.as_python(value)) is value else as_json(item)
    if is_dataframe(value):
        return _table(value)
    if hasattr(value, "ndim") and hasattr(value, "__len__"):
        if not value.ndim:
            return as_json(value[()])
        # `tolist` would make integers of the finest dates.
        return as_json(list(value) if value.ndim > 1 or value.dtype.kind in "mM" else value.tolist())
    return str(value)


def stored(history: History, session_id: str, agent_id: str) -> tuple[Any, contexts.Marker | None]:
    """The answer, with its marker if it is in a blob. One that is large or unreadable gives its description."""
    answer = history.answer(agent_id)
    if (found := contexts.marker(answer)) is None:
        return answer, None
    folder = locks.session_folder(session_id)
    file = folder / "contexts" / found.handle
    try:
        if contexts.HANDLE.fullmatch(found.handle) and file.stat().st_size <= _MOST_BYTES:
            answer = reading.decode(memoryview(bytearray(file.read_bytes())), folder / "files")
            # A category is stored once, however often it would be spelled out.
            lengths = map(len, json.JSONEncoder(default=len).iterencode(as_json(answer)))
            if all(length <= 8 * _MOST_BYTES for length in itertools.accumulate(lengths)):
                return answer, found
    except (OSError, HostError) as error:
        return f"{found.description} [cannot be read: {getattr(error, 'strerror', error)}]", found
    return found.description, found


def view(history: History, session_id: str, agent: AgentRow, last_cells: int = -1) -> dict[str, Any]:
    """As `History.view`, which only describes an answer that is in a blob."""
    shown = history.view(agent, last_cells)
    answer, found = stored(history, session_id, agent.id) if agent.status == "completed" else (None, None)
    return shown | {"outcome": clip(as_text(answer), 20_000)} if found else shown


def _sorted(members: Any) -> list[Any]:
    try:
        return sorted(members)
    except (TypeError, ArithmeticError):
        return sorted(members, key=repr)


def _has_labels(table: Any) -> bool:
    return any(table.index.names) or not table.index.equals(sys.modules["pandas"].RangeIndex(len(table)))


def _table(table: Any) -> Any:
    """As pandas' `split` form, which needs no label to be unique or text."""
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    labels = {"columns": list(table.columns)} if table.ndim == 2 else {"name": table.name}
    return as_json({**labels, "index": list(table.index), "data": cells})
