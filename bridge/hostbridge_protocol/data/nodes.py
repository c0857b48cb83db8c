"""What the encoders of all types share: tagged nodes, binary parts, and refusals."""

import importlib
from collections.abc import Sequence
from typing import Any, Protocol

TAG = "\0"
Chunk = bytes | memoryview


class UnfitError(Exception):
    """What the value at hand is, and what to do about it. The writer adds its place."""

    def __init__(self, what: str, hint: str) -> None:
        super().__init__(what, hint)
        self.what, self.hint = what, hint


class Part:
    """Bytes that travel after the tree. They stay where they are until they are sent."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.size = sum(map(len, chunks))


class Nested(Protocol):
    """The writer, as an array or a table sees it."""

    place: list[Any]  # keys, and `Step`s

    def exact(self, value: Any) -> Any:
        """The node of a label or a cell, in which a tuple stays one."""

    def cells(self, items: list[Any]) -> list[Any]: ...


class Step(str):
    """A piece of a place that is written as it is, such as `.index`."""


def node(tag: str, *fields: Any) -> dict[str, list[Any]]:
    return {TAG: [tag, *fields]}


def library(name: str) -> Any:
    """Imported only when a value needs it. No name here ever comes from a blob."""
    return importlib.import_module(name)


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class Allowance:
    """A range or a column of nulls takes no bytes however long it is, so a blob may claim only so many items."""

    def __init__(self, size: int) -> None:
        self._left = 10_000_000 + 16 * size

    def spend(self, items: int) -> None:
        self._left -= items
        expect(items >= 0 and self._left >= 0, "it claims far more items than it has bytes for")
