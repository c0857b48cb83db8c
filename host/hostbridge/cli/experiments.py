"""`hostbridge eval` and `hostbridge measure`."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from hostbridge_protocol.experiments.report import Report
from hostbridge_protocol.text import one_line

from ..app.session import Session
from ..experiments import evals, grading, long_context, workspace
from .common import FILE, PATH, brief_errors, config_options, echo, put
from .driving import driven
from .terminal import TerminalApprover

_SKILL = click.Path(exists=True, path_type=Path)


class _NotRunError(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("skill", type=_SKILL)
@click.option("--baseline", type=_SKILL, help="An earlier version to compare with, in place of no skill.")
@click.option("--model", help="The model that does the work.")
@click.option("--judge", help="The model that grades it. Default: the same.")
@click.option("--repeats", type=click.IntRange(1), default=1, help="Runs of each eval on each side.")
@click.option("--min-pass-rate", type=click.FloatRange(0, 1), default=1.0, show_default=True, help="For exit code 0.")
@click.option("--workspace", "folder", type=PATH, help="Where the results go. Default: SKILL-workspace beside it.")
@click.option("--fresh", is_flag=True, help="Take nothing from an earlier run that did not complete.")
@config_options
def eval(
    skill: Path,
    baseline: Path | None,
    model: str | None,
    judge: str | None,
    repeats: int,
    min_pass_rate: float,
    folder: Path | None,
    fresh: bool,
    config: Path | None,
    settings: dict[str, Any],
) -> None:
    """Run a skill's evals/evals.json with and without it.

    The exit code is 0 if the skill passes, 1 if it does not, and 2 if the evals could not all be run and graded.
    """
    skill = _folder(skill)
    variants: dict[str, Any] = {"old_skill": {"skills": [_folder(baseline)]}} if baseline else {"without_skill": {}}
    put(settings, "model", model)
    with _not_run():
        cases, folder = evals.cases(skill), folder or skill.with_name(f"{skill.name}-workspace")
        folder.mkdir(parents=True, exist_ok=True)

        async def work(session: Session) -> Report:
            if judge:
                await session._host.admission.model(judge, None)
            score = grading.grader(session.llm, session.ask, judge)
            all_variants = variants | {"with_skill": {"skills": [skill]}}
            return await session.evaluate(cases, all_variants, score, repeats, fresh=fresh, skills=[])

        report = _reported(work, [judge], config, settings)
        for row in (row for row in report.rows if row["variant"] == "with_skill" and not row["error"]):
            case = cases[row["case"]]
            for one in (one for one in workspace.results(row, case) if not one["passed"]):
                assertion, evidence = one_line(one["text"], 200), one_line(one["evidence"], 300)
                echo(f"FAILED {one_line(case['name'], 60)}: {assertion} ({evidence})")
        echo(f"Results: {workspace.write(folder, report)}")
        _require_complete(report)
    rate = report.summary["with_skill"]["mean"]
    if rate < min_pass_rate - 1e-9:
        raise click.ClickException(
            f"the pass rate with the skill is {rate:.3f}, under {min_pass_rate:g} (--min-pass-rate)"
        )
    if report.differences["with_skill"]["high"] < 0:
        raise click.ClickException("the skill does clearly worse than its baseline")


@click.command()
@click.option("--model", "models", multiple=True, help="A model to measure. Give several to compare them.")
@click.option("--instructions", multiple=True, type=FILE, help="A text for the system prompt, to compare with none.")
@click.option("--depth", "depths", multiple=True, type=click.IntRange(0, 8), help="Levels of sub-agents to allow.")
@click.option("--shape", "shapes", multiple=True, type=click.Choice(get_args(long_context.Shape)), help="Default: all.")
@click.option("--cases", type=click.IntRange(1), default=5, show_default=True, help="Of each shape.")
@click.option("--lines", type=int, default=1000, show_default=True, help="Of each context, at about 100 characters.")
@click.option("--repeats", type=click.IntRange(1), default=1, help="Runs of each case in each variant.")
@click.option("--seed", type=int, default=0, help="Another seed gives other cases.")
@click.option("-o", "--output", "folder", type=PATH, help="A folder for report.html and rows.jsonl.")
@click.option("--fresh", is_flag=True, help="Take nothing from an earlier run that did not complete.")
@config_options
def measure(
    models: Sequence[str],
    instructions: Sequence[Path],
    depths: Sequence[int],
    shapes: Sequence[long_context.Shape],
    cases: int,
    lines: int,
    repeats: int,
    seed: int,
    folder: Path | None,
    fresh: bool,
    config: Path | None,
    settings: dict[str, Any],
) -> None:
    """Measure models, prompts or depths on long-context tasks with known answers."""
    put(settings, "model", models[0] if models else None)
    put(settings, "agents.max_depth", max(depths) + 1 if depths else None)
    with _not_run():
        made = long_context.long_context_cases(
            dict.fromkeys(shapes or get_args(long_context.Shape)), cases, lines, seed
        )
        axes: list[dict[str, dict[str, Any]]] = [
            {model: {"model": model} for model in models},
            {"plain": {}} | {str(file): {"instructions": _text(file)} for file in instructions} if instructions else {},
            {f"depth {depth}": {"max_depth": depth} for depth in depths},
        ]
        variants = {
            ", ".join(name for name, _ in chosen) or "default": {k: v for _, one in chosen for k, v in one.items()}
            for chosen in itertools.product(*(axis.items() for axis in axes if axis))
        }
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        report = _reported(lambda s: s.evaluate(made, variants, repeats=repeats, fresh=fresh), models, config, settings)
        echo("\nRight answers by shape")
        for variant, shape in itertools.product(variants, dict.fromkeys(case["shape"] for case in made)):
            own = [
                row["score"] for row in report.rows if (row["variant"], made[row["case"]]["shape"]) == (variant, shape)
            ]
            echo(f"  {variant}, {shape}: {sum(own):g} of {len(own)}")
        if folder:
            report.to_html(folder / "report.html")
            report.to_jsonl(folder / "rows.jsonl")
            echo(f"Results: {folder}")
        _require_complete(report)


def _reported(
    work: Callable[[Session], Awaitable[Report]],
    models: Sequence[str | None],
    config: Path | None,
    settings: dict[str, Any],
) -> Report:
    """`models` were named on the command line, so they need no place in `models.allowed`."""

    async def allowing(session: Session) -> Report:
        for model in filter(None, models):
            session._host.catalog.allow(model)
        return await work(session)

    try:
        report = driven(allowing, approver=TerminalApprover.if_interactive(), config=config, **settings)
    except click.Abort:
        raise ValueError("stopped. What was paid for is kept: run the same command again to go on") from None
    echo(repr(report))
    return report


def _require_complete(report: Report) -> None:
    if not report.is_complete:
        raise ValueError("not all trials could be run and scored. Run the same command again to pay only for those")


@contextlib.contextmanager
def _not_run() -> Iterator[None]:
    try:
        with brief_errors():
            yield
    except click.ClickException as error:
        raise _NotRunError(error.message) from None


def _folder(skill: Path) -> Path:
    """A skill may be named by its SKILL.md."""
    return (skill if skill.is_dir() else skill.parent).resolve()


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None
