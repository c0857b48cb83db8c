"""What a prompt says of a context, in its place."""

import itertools
import reprlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

WHOLE_CHARS = 8000
_START_CHARS = 1000
_KEYS_CHARS = 4000
_START_LINES = 10
_MOST_COLUMNS = 100
_MOST_SAMPLES = 12
_SAMPLE_CHARS = 200


class _Brief(reprlib.Repr):
    def repr_instance(self, value: Any, level: int) -> str:
        if is_dataframe(value) or _is_array(value) or isinstance(value, Path):
            return f"<{line(value) if isinstance(value, Path) else _kind(value)}>"
        return super().repr_instance(value, level)

    def repr_int(self, value: int, level: int) -> str:
        return super().repr_int(value, level) if value.bit_length() < 14_000 else "<an int of over 4,000 digits>"


_brief = _Brief()
vars(_brief).update(maxlevel=3, maxdict=20, maxlist=8, maxtuple=8, maxstring=120, maxother=120)


class Preview(NamedTuple):
    description: str  # one line
    preview: str
    whole: bool


def is_dataframe(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _repr(value: Any) -> str:
    try:
        return repr(value)
    except ValueError:  # an int with too many digits to print
        return " " * (WHOLE_CHARS + 1)


def line(value: Any) -> str:
    """What a record says of an answer that it does not hold."""
    if is_dataframe(value):
        return _columns(value)
    if isinstance(value, Path):
        return f"the file {value.name}"
    if type(value).__module__.startswith(("matplotlib.", "PIL.", "seaborn.")):
        return "the file figure.png"
    return _kind(value) if _is_array(value) else _brief.repr(value)


def of(value: Any, size: int, has_arrays: bool = False) -> Preview:
    """`size` is that of the encoded value, so that nothing large is ever turned into text."""
    if isinstance(value, str):
        return _text(value)
    if is_dataframe(value):
        return _table(value, size)
    description = _kind(value)
    # numpy and pandas round and cut what they show, so that is never the whole.
    if size <= 2 * WHOLE_CHARS and not has_arrays and len(text := _repr(value)) <= WHOLE_CHARS:
        return Preview(description, text, True)
    if isinstance(value, bytes | bytearray):
        return Preview(description, repr(bytes(value[:60])), False)
    if isinstance(value, dict):
        start = _items(value)
    elif isinstance(value, list | tuple):
        start = _fitting((f"[{at}] {_sample(item)}" for at, item in enumerate(value[:3])), _START_CHARS)
    else:
        return Preview(description, (repr if _is_array(value) else _brief.repr)(value)[:_START_CHARS], False)
    return Preview(f"{description}, about {size:,} {'bytes' if has_arrays else 'characters'} in all", start, False)


def _text(value: str) -> Preview:
    lines = value.count("\n") + (value[-1:] not in "\n")
    description = f"{_kind(value)} in {lines:,} line{'s' * (lines != 1)}"
    description += r", which end in \r\n" * ("\r\n" in value[:WHOLE_CHARS])
    if len(value) <= WHOLE_CHARS:
        return Preview(description, value.removesuffix("\n").removesuffix("\r"), True)
    return Preview(description, _fitting(value[: _START_CHARS + 1].split("\n")[:_START_LINES], _START_CHARS), False)


def _columns(table: Any) -> str:
    if table.ndim == 1:
        return f"{_kind(table)}, of dtype {table.dtype}{_index(table.index)}"
    types = [f"{_brief.repr(name)} ({kind})" for name, kind in itertools.islice(table.dtypes.items(), _MOST_COLUMNS)]
    more = len(table.columns) - len(types)
    return (
        f"{_kind(table)} with the columns {', '.join(types)}{f' and {more:,} more' * bool(more)}{_index(table.index)}"
    )


def _index(index: Any) -> str:
    if type(index).__name__ == "RangeIndex":
        return ""
    kinds = index.dtypes if index.nlevels > 1 else [index.dtype]
    levels = (
        f"{_brief.repr(name) if name is not None else 'unnamed'} ({kind})"
        for name, kind in zip(index.names, kinds, strict=True)
    )
    return f", and the index {', '.join(levels)}"


def _table(table: Any, size: int) -> Preview:
    frame, description = table.to_frame() if table.ndim == 1 else table, _columns(table)
    # As CSV, since pandas' own display rounds numbers and cuts text.
    if size <= 8 * WHOLE_CHARS and len(text := frame.to_csv().rstrip("\n")) <= WHOLE_CHARS:
        return Preview(description, text, True)
    return Preview(description, frame.head(3).to_string(max_cols=30, max_colwidth=40)[:_KEYS_CHARS], False)


def _kind(value: Any) -> str:
    if isinstance(value, str):
        return f"a str of {len(value):,} characters"
    if isinstance(value, bytes | bytearray):
        return f"{len(value):,} bytes"
    if is_dataframe(value):
        return f"a pandas {type(value).__name__} of {len(value):,} rows"
    if _is_array(value):
        return f"a numpy array of shape {value.shape} and dtype {value.dtype}"
    if isinstance(value, set | frozenset):
        return f"a set of {len(value):,} items"
    if isinstance(value, dict | list | tuple):
        return f"a {'dict' if isinstance(value, dict) else 'list'} of {len(value):,} items"
    return f"of type {type(value).__name__}"


def _items(value: dict[Any, Any]) -> str:
    """A few keys, each with the start of its value; or, of many, a few like that and then the rest bare."""
    sampled = _MOST_SAMPLES if len(value) <= _MOST_SAMPLES else 2
    items = iter(value.items())
    lines = [f"{_brief.repr(key)}: {_sample(item)}" for key, item in itertools.islice(items, sampled)]
    shown = _fitting(itertools.chain(lines, (_brief.repr(key) for key, _ in items)), WHOLE_CHARS - 50)
    more = len(value) - shown.count("\n") - 1
    return f"{shown}\n[and {more:,} more keys]" if more > 0 else shown


def _sample(item: Any) -> str:
    if is_dataframe(item):
        return _columns(item)
    if isinstance(item, str):
        return f"{_kind(item)}: {item[:_SAMPLE_CHARS]!r}..." if len(item) > _SAMPLE_CHARS else repr(item)
    text = _brief.repr(item)[: 3 * _SAMPLE_CHARS]
    return f"{_kind(item)}: {text}" if "..." in text and isinstance(item, dict | list | tuple) else text


def _fitting(lines: Iterable[str], room: int) -> str:
    """As many whole lines as fit, or the start of the first."""
    kept: list[str] = []
    for line in lines:
        if len(line) > room:
            return "\n".join(kept) or line[:room]
        kept.append(line)
        room -= len(line) + 1
    return "\n".join(kept)
