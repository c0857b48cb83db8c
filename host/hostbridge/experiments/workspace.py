"""The results of a skill's evals, in the folders and files that the Agent Skills documentation lays out."""

import itertools
import json
import re
import statistics
from pathlib import Path
from typing import Any

from hostbridge_protocol.experiments.report import Report, Row

from .grading import answer_text, outputs


def write(workspace: Path, report: Report) -> Path:
    """Into the workspace's next `iteration-N`, which it returns."""
    folder = _next_iteration(workspace)
    names = _folder_names([str(case["name"]) for case in report.cases])
    is_repeated = any(row["repeat"] for row in report.rows)
    for row in report.rows:
        place = folder / names[row["case"]] / row["variant"]
        _write_trial(place / f"run-{row['repeat'] + 1}" if is_repeated else place, row, report.cases[row["case"]])
    _dump(folder / "benchmark.json", {"run_summary": _summary(report)})
    report.to_html(folder / "report.html")
    report.to_jsonl(folder / "rows.jsonl")
    return folder


def results(row: Row, case: Any) -> list[dict[str, Any]]:
    """Each assertion with its verdict. Those of a failed trial have failed."""
    unmet = [{"text": text, "passed": False, "evidence": row["error"]} for text in case["assertions"]]
    return list(row["notes"].get("assertions", unmet))


def _next_iteration(workspace: Path) -> Path:
    taken = (re.fullmatch(r"iteration-(\d+)", path.name) for path in workspace.glob("iteration-*"))
    for number in itertools.count(max((int(found[1]) for found in taken if found), default=0) + 1):
        try:
            (folder := workspace / f"iteration-{number}").mkdir(mode=0o700, parents=True)
        except FileExistsError:  # another run has just taken it
            continue
        break
    return folder


def _folder_names(names: list[str]) -> list[str]:
    safe = [f"eval-{re.sub(r'[^a-z0-9_]+', '-', name.lower())[:60].strip('-')}" for name in names]
    return safe if len(set(safe)) == len(safe) else [f"{name}-{at}" for at, name in enumerate(safe, 1)]


def _write_trial(folder: Path, row: Row, case: Any) -> None:
    (folder / "outputs").mkdir(parents=True)
    for name, data in outputs(row["child"], row["answer"], case).items():
        (path := folder / "outputs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    (folder / "answer.txt").write_text(row["error"] or answer_text(row["answer"]), "utf-8", "backslashreplace")
    _dump(folder / "timing.json", {"total_tokens": row["tokens"], "duration_ms": round(row["seconds"] * 1000)})
    graded = results(row, case)
    passed = sum(one["passed"] for one in graded)
    summary = {"passed": passed, "failed": len(graded) - passed, "total": len(graded), "pass_rate": row["score"]}
    _dump(folder / "grading.json", {"assertion_results": graded, "summary": summary})


def _summary(report: Report) -> dict[str, Any]:
    measures, summary = {"pass_rate": "score", "time_seconds": "seconds", "tokens": "tokens"}, dict[str, Any]()
    for variant in report.summary:
        summary[variant] = {}
        for measure, key in measures.items():
            seen = [row[key] for row in report.rows if row["variant"] == variant]
            summary[variant][measure] = {
                "mean": statistics.fmean(seen),
                "stddev": statistics.stdev(seen) if seen[1:] else 0,
            }
    baseline, skill = summary.values()
    return summary | {"delta": {measure: skill[measure]["mean"] - baseline[measure]["mean"] for measure in measures}}


def _dump(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
