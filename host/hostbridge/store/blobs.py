"""Long texts are kept once for each session, however many rows hold them."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .database import Database, Statement

_MARK = "\x01blob:"
_ESCAPED_MARK = json.dumps(_MARK)[1:-1]
_SHORTEST = 512
_INSERT = "INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)"
_REMEMBERED = 64
_TEXTLESS = frozenset({type(None), bool, int, float})  # most fields of a record, and not worth a call


class Json(NamedTuple):
    """A parameter that is encoded when it is committed. Its data must not change meanwhile."""

    data: Any


class Long(NamedTuple):
    """A parameter that may be a long text."""

    value: str


class BlobWriter:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._recent: dict[str, str] = {}  # a map's prompt comes again and again

    def encode(self, statements: list[Statement]) -> list[Statement]:
        """The blobs come first. All that this returns must be committed, before or with what it returns next."""
        blobs: list[Statement] = []

        def keep(data: bytes) -> str:
            digest = hashlib.sha256(data).hexdigest()[:32]
            blobs.append((_INSERT, (self._session_id, digest, data)))
            return digest

        def shorten(text: str) -> str:
            if len(text) < _SHORTEST and not text.startswith(_MARK):
                return text
            mark = self._recent.pop(text, None) or _MARK + keep(text.encode(errors="surrogatepass"))
            if len(text) < 1 << 20:
                self._recent[text] = mark
            if len(self._recent) > _REMEMBERED:
                del self._recent[next(iter(self._recent))]
            return mark

        def encode(parameter: Any) -> Any:
            if type(parameter) is Json:
                return json.dumps(each_text(parameter.data, shorten))
            if type(parameter) is Long:
                return shorten(parameter.value)
            return parameter

        rows: list[Statement] = [
            (sql, list(map(encode, parameters)) if isinstance(parameters, list) else parameters)
            for sql, parameters in statements
        ]
        return blobs + rows


class BlobReader(NamedTuple):
    database: Database
    session_id: str

    def data(self, digest: str) -> bytes | None:
        rows = self.database.query("SELECT data FROM blobs WHERE session_id = ? AND hash = ?", self.session_id, digest)
        return rows[0]["data"] if rows else None

    def text(self, text: str) -> str:
        data = self.data(text[len(_MARK) :]) if text.startswith(_MARK) else None
        return text if data is None else data.decode(errors="surrogatepass")

    def json(self, text: str | None) -> Any:
        data = text and json.loads(text)
        return each_text(data, self.text) if text and _ESCAPED_MARK in text else data


def named_in(column: str) -> list[str]:
    """The hashes of the blobs that a column's text may stand for."""
    return re.findall(r"blob:([0-9a-f]{32})", column)


def each_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {key: item if type(item) in _TEXTLESS else each_text(item, change) for key, item in data.items()}
    return [each_text(item, change) for item in data] if isinstance(data, (list, tuple)) else data
