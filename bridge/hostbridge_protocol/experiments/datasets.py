"""A pydantic-evals Dataset as cases, and its evaluators as their score."""

import importlib
import statistics
import sys
from collections.abc import Mapping
from typing import Any

from .scoring import Score


def is_dataset(cases: Any) -> bool:
    return "pydantic_evals" in sys.modules and isinstance(cases, sys.modules["pydantic_evals"].Dataset)


def read(dataset: Any) -> tuple[list[dict[str, Any]], Score | None]:
    cases = []
    for source in dataset.cases:
        inputs = source.inputs.model_dump() if hasattr(source.inputs, "model_dump") else source.inputs
        has_prompt = isinstance(inputs, Mapping) and "prompt" in inputs
        case = dict(inputs) if has_prompt else {"prompt" if isinstance(inputs, str) else "context": inputs}
        given = {"name": source.name, "expected": source.expected_output, "metadata": source.metadata}
        case |= {key: value for key, value in given.items() if value is not None}
        cases.append(case | {"inputs": source.inputs, "evaluators": [*dataset.evaluators, *source.evaluators]})
    return cases, _evaluated if any(case["evaluators"] for case in cases) else None


async def _evaluated(answer: Any, case: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    """The mean of the assertions and scores. Each result, labels too, is a note."""
    library = importlib.import_module("pydantic_evals.evaluators")
    no_spans = importlib.import_module("pydantic_evals.otel._errors").SpanTreeRecordingError
    context = library.EvaluatorContext(
        name=case.get("name"),
        inputs=case["inputs"],
        metadata=case.get("metadata"),
        expected_output=case.get("expected"),
        output=answer,
        duration=seconds,
        _span_tree=no_spans("an agent's steps are in `child.record()`, which a `score` function can read"),
        attributes={},
        metrics={},
    )
    results: list[tuple[str, Any]] = []
    for evaluator in case["evaluators"]:
        given = await evaluator.evaluate_async(context)
        named = given if isinstance(given, Mapping) else {evaluator.get_default_evaluation_name(): given}
        results += [
            (name, one.value if isinstance(one, library.EvaluationReason) else one) for name, one in named.items()
        ]
    if not (numbers := [value for _, value in results if not isinstance(value, str)]):
        raise ValueError("no evaluator gave an assertion or a score for this case")
    return {"results": [list(result) for result in results], "score": statistics.fmean(numbers)}
