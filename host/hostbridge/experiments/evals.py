"""A skill's `evals/evals.json`, in the Agent Skills format, as cases."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic.alias_generators import to_snake

from hostbridge_protocol.data import folders

from ..broker.signatures import explain

FILE = Path("evals", "evals.json")
_EXAMPLE = '{"evals": [{"id": 1, "prompt": "...", "expected_output": "...", "assertions": ["..."]}]}'


def _sentence(assertion: Any) -> Any:
    """Some tools write an assertion as an object."""
    if isinstance(assertion, dict):
        return assertion.get("text") or assertion.get("description") or assertion
    return assertion


_Text = Annotated[str, Field(pattern=r"\S")]


class _Written(BaseModel):
    """Unknown keys are other tools' own, so one of ours in another spelling must not pass for one."""

    @model_validator(mode="before")
    @classmethod
    def _plain_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {to_snake(key.strip()).replace(" ", "_"): value for key, value in given.items()}


class _Eval(_Written):
    id: int | str | None = None
    name: str | None = None
    prompt: _Text
    expected_output: str | None = None
    files: list[str] | None = None
    assertions: list[Annotated[_Text, BeforeValidator(_sentence)]] | None = Field(
        None, validation_alias=AliasChoices("assertions", "expectations")
    )


class _Evals(_Written):
    evals: Annotated[list[_Eval], Field(min_length=1)]


def cases(skill: Path) -> list[dict[str, Any]]:
    path = skill / FILE
    try:
        evals = _Evals.model_validate(json.loads(path.read_bytes())).evals
    except FileNotFoundError:
        raise ValueError(f"there is no {path}; write one such as {_EXAMPLE}") from None
    except ValidationError as error:
        raise ValueError(f"{path} is not of the form {_EXAMPLE}: {explain(error.errors())}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    return [_case(one, str(one.name or (at if one.id is None else one.id)), skill) for at, one in enumerate(evals, 1)]


def _case(one: _Eval, name: str, skill: Path) -> dict[str, Any]:
    expected = (one.expected_output or "").strip()
    if not (assertions := one.assertions or [f"The result is as described: {expected}"] * bool(expected)):
        raise ValueError(f'the eval {name} in {skill / FILE} has nothing to grade by; give it "assertions"')
    files = {inner: source for listed in one.files or () for inner, source in _files(listed, skill, name).items()}
    prompt = one.prompt + "\n\nSave any files that you produce in your working folder."
    return {"name": name, "prompt": prompt, "files": files, "rubric": expected, "assertions": assertions}


def _files(listed: str, skill: Path, name: str) -> dict[str, Path]:
    """Under the names that the eval gives them. They go to a model, so a skill can name only its own files."""
    relative, where = Path(listed.replace("\\", "/")), f"the eval {name} names the file {listed!r}"
    found = [path for path in (skill / relative, skill / FILE.parent / relative) if path.exists()]
    if not found:
        raise ValueError(f"{where}, and there is no {skill / relative}")
    if ".." in relative.parts or relative.is_absolute() or not found[0].resolve().is_relative_to(skill.resolve()):
        raise ValueError(f"{where}, which is not inside the skill's folder; put a copy in evals/files")
    if found[0].is_dir():
        return {f"{relative}/{inner}": found[0] / inner for inner in folders.names(found[0])}
    return {str(relative): found[0]}
