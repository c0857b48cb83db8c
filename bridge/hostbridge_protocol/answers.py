"""Typed answers and batches, as both `rlm` and the host's own API present them."""

from collections.abc import Iterable
from typing import Any

from . import envelopes, values
from .errors import HostError


def json_schema(output_schema: Any) -> Any:
    """`output_schema` is a JSON Schema or a pydantic model; this is always the former."""
    return output_schema.model_json_schema() if hasattr(output_schema, "model_json_schema") else output_schema


def typed(answer: Any, output_schema: Any) -> Any:
    """The answer, as an instance if `output_schema` is a pydantic model."""
    if not hasattr(output_schema, "model_validate_json"):
        return answer
    try:
        return output_schema.model_validate_json(values.printable(answer))
    except ValueError as error:
        failure = HostError(f"the answer is not a valid {output_schema.__name__}: {error}", "invalid_result")
        failure.results = [answer]
        raise failure from None


def batch(replies: Iterable[envelopes.Envelope], return_exceptions: bool, output_schema: Any = None) -> list[Any]:
    results = []
    for reply in replies:
        outcome = envelopes.outcome(reply)
        try:
            results.append(outcome if isinstance(outcome, HostError) else typed(outcome, output_schema))
        except HostError as error:
            results.append(error)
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
