"""A DataFrame's table, rebuilt from the text of its cells. Nothing else of its HTML is kept."""

import functools
import re
from html.parser import HTMLParser
from typing import Any

from ..text import one_line
from .markup import QUIET, Html, tag

_MOST_HTML_CHARS = 300_000
_MOST_ROWS, _MOST_COLUMNS, _MOST_CELLS, _CELL_CHARS = 70, 40, 1500, 120
_SIZE = re.compile(r"\d+ rows \u00d7 \d+ columns|shape: \([\d_, ]+\)")  # as pandas and polars give it


def table_of(output: dict[str, Any]) -> dict[str, Any] | None:
    """`head` and `body` are rows of cells. A cell is its text, whether it is a heading, and its two spans."""
    html = output.get("data", {}).get("text/html")
    return _read(html[:_MOST_HTML_CHARS], len(html) > _MOST_HTML_CHARS) if isinstance(html, str) else None


def table_html(table: dict[str, Any]) -> Html:
    def row(cells: list[Any]) -> Html:
        return tag("tr", [_cell(*cell) for cell in cells])

    sections = tag("thead", list(map(row, table["head"]))), tag("tbody", list(map(row, table["body"])))
    return tag(
        "div",
        tag(
            "div",
            tag("table", *sections, class_="dataframe", style="margin:0;white-space:nowrap"),
            style="max-height:26em;overflow:auto",
        ),
        bool(table["note"]) and tag("div", table["note"], style=f"{QUIET};font-size:12px"),
        style="margin:8px 0",
    )


def _cell(text: str, is_heading: bool, rows: int, columns: int) -> Html:
    spans = {name: span for name, span in (("rowspan", rows), ("colspan", columns)) if span > 1}
    return tag("th" if is_heading else "td", text, **spans)


@functools.lru_cache(8)  # a running cell's outputs are read at each redraw
def _read(html: str, cut: bool) -> dict[str, Any] | None:
    reader = _Reader()
    try:
        reader.feed(html)
    except AssertionError:  # how html.parser refuses some declarations
        return None
    if not reader.cells:
        return None
    size = _SIZE.search(html[:1000]) or _SIZE.search(html[-200:])
    notes = [size[0] if size else "", "only its start is shown" * (cut or reader.cut)]
    return {
        name: [[[one_line(text, _CELL_CHARS), *rest] for text, *rest in row] for row in rows if row]
        for name, rows in (("head", reader.head), ("body", reader.body))
    } | {"note": " · ".join(filter(None, notes))}


class _Reader(HTMLParser):
    """Reads the first table."""

    def __init__(self) -> None:
        super().__init__()
        self.head: list[list[Any]] = []
        self.body: list[list[Any]] = []
        self.cells = 0
        self.cut = False
        self._rows = self.body
        self._row: list[Any] | None = None
        self._cell: list[Any] | None = None
        self._ended = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._ended:
            return
        if tag in ("thead", "tbody"):
            self._rows = self.head if tag == "thead" else self.body
        elif tag == "tr" and (len(self._rows) >= _MOST_ROWS or self.cells >= _MOST_CELLS):
            self.cut = self._ended = True
        elif tag == "tr":
            self._row = []
            self._rows.append(self._row)
        elif tag in ("td", "th") and self._row is not None:
            self._cell = ["", tag == "th", *(_span(dict(attrs).get(name)) for name in ("rowspan", "colspan"))]
            if len(self._row) < _MOST_COLUMNS:
                self._row.append(self._cell)
                self.cells += 1
            else:
                self.cut = True

    def handle_endtag(self, tag: str) -> None:
        self._ended = self._ended or tag == "table"
        if tag in ("td", "th", "tr", "table"):
            self._cell = None

    def handle_data(self, data: str) -> None:
        if self._cell and len(self._cell[0]) < 4 * _CELL_CHARS and not self.cdata_elem:
            self._cell[0] += data


def _span(value: str | None) -> int:
    return int(value) if value and re.fullmatch(r"[0-9]{1,2}", value) else 1
