"""Typed answers and batches, as both `rlm` and the host's own API present them."""

import types
from collections.abc import Awaitable, Callable
from typing import Any

from . import values
from .errors import HostError
from .text import clip

_MOST_MENDS = 2


def plain_value(value: Any) -> Any:
    """Under a schema: a pydantic or numpy value as the plain one that it equals. Any other stays, to be refused."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    # numpy would turn some dates and durations into integers.
    if type(value).__module__ == "numpy" and hasattr(value, "tolist") and value.dtype.kind in "biufSUO":
        return value.tolist() if value.dtype.char != "g" else value
    return value


def plain_number(value: Any) -> Any:
    """One of numpy's numbers as Python's, which it becomes with a schema and without."""
    return plain_value(value) if type(value).__module__ == "numpy" and not hasattr(type(value), "__len__") else value


def json_schema(output_schema: Any) -> Any:
    """`output_schema` is a JSON Schema or a pydantic model; this is always the former."""
    if hasattr(output_schema, "model_json_schema"):
        return output_schema.model_json_schema()
    if isinstance(output_schema, type | types.GenericAlias):
        hint = 'a JSON Schema such as {"type": "integer"}, or a pydantic model such as RootModel[list[Item]]'
        raise TypeError(f"output_schema cannot be {output_schema!r}; pass {hint}")
    return output_schema


def is_model(output_schema: Any) -> bool:
    return hasattr(output_schema, "model_validate_json")


def typed(answer: Any, output_schema: Any) -> Any:
    """The answer, as an instance if `output_schema` is a pydantic model."""
    if not is_model(output_schema):
        return answer
    try:
        return output_schema.model_validate_json(values.printable(answer))
    except ValueError as error:
        failure = HostError(f"the answer is not a valid {output_schema.__name__}: {error}", "invalid_result")
        failure.results = [answer]
        raise failure from None


async def mended(answer: Any, output_schema: Any, send_back: Callable[[str], Awaitable[Any]]) -> Any:
    """As `typed`, for an agent's answer. Only the caller can run a model's validators, so it sends a misfit back."""
    for _ in range(_MOST_MENDS):
        try:
            return typed(answer, output_schema)
        except HostError as misfit:
            try:
                answer = await send_back(clip(str(misfit), 4000))
            except HostError as error:
                misfit.args = (f"{misfit}\nIt could not be mended: {error}",)
                raise misfit from None
    return typed(answer, output_schema)


def batch(results: list[Any], return_exceptions: bool) -> list[Any]:
    """`results` holds each item's value or HostError."""
    failed = [(index, item) for index, item in enumerate(results) if isinstance(item, HostError)]
    if return_exceptions or not failed:
        return results
    index, first = failed[0]
    error_of_batch = HostError(
        f"{len(failed)} of {len(results)} items failed; this error's .results holds every value and error. "
        f"Item {index}: {first}",
        first.code,
        "ambiguous" if any(item.effects == "ambiguous" for _, item in failed) else "settled",
    )
    error_of_batch.results = results
    raise error_of_batch
