"""An experiment's report: the variants as a table and a chart, their differences, and the cases to look at."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from ..text import clip, one_line, plain
from .agents import agent_html
from .markup import MONO, QUIET, Html, badge, block, card, colour, count, fold, quiet, tag

Shown = dict[str, Any]
Span = tuple[float, float]

_CAUSES, _CASES_AS_TEXT, _CHART_CHARS = 5, 10, 21
_CELL = "padding:3px 14px 3px 0;white-space:nowrap"
_LEGEND = "Intervals are 95%, over cases. A failed trial scores 0, or the lowest score if that is less."
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def html(shown: Shown) -> Html:
    return card(
        tag("div", tag("b", _headline(shown))),
        [block(note, "timeout") for note in shown["notes"]],
        _table(*_scores(shown), dict.fromkeys(shown["summary"], "running")),
        bool(shown["differences"])
        and _table(
            *_differences(shown), {name: _verdict(one, shown)[1] for name, one in shown["differences"].items()}, 0
        ),
        tag("div", _LEGEND, style=QUIET),
        [block(line, "failed") for line in _failures(shown)],
        [
            [
                tag("div", tag("b", title), style="margin-top:10px"),
                [_case_html(case, shown) for case in group["cases"]],
                [tag("div", line, style=QUIET) for line in _more(group, len(group["cases"]))],
            ]
            for title, group in _groups(shown)
        ],
    )


def page(shown: Shown) -> str:
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    head += '<meta name="color-scheme" content="light dark"><title>Experiment</title>'
    body = tag("body", html(shown), style="font-family:system-ui,sans-serif;margin:24px")
    return f'<!doctype html><html lang="en"><head>{head}</head>{body}</html>\n'


def text(shown: Shown) -> str:
    lines = [_headline(shown), *shown["notes"], "", *_text_table(*_scores(shown))]
    if shown["differences"]:
        lines += ["", *_text_table(*_differences(shown), 0)]
    lines += ["", _LEGEND, *_failures(shown)]
    for title, group in _groups(shown):
        cases = group["cases"][:_CASES_AS_TEXT]
        lines += ["", title, *(f"  {one_line(case['name'], 40)}: {_means(case, shown)}" for case in cases)]
        lines += [f"  {line}" for line in _more(group, len(cases))]
    return plain("\n".join(lines))


def _headline(shown: Shown) -> str:
    sizes = count(shown["cases"], "case"), count(len(shown["summary"]), "variant"), count(shown["repeats"], "repeat")
    return " \N{MULTIPLICATION SIGN} ".join(sizes)


def _scores(shown: Shown) -> tuple[list[list[str]], dict[str, Any], Span]:
    summary = shown["summary"]
    rows = [["Variant", "Score", "Interval", "Failed", "Cost", "Tokens a trial", "Time a trial"]]
    for name, one in summary.items():
        cost = f"${one['usd']:.4f}" if one["usd"] else "-"
        each = f"{one['tokens'] / one['trials']:,.0f}", f"{one['seconds'] / one['trials']:.1f} s"
        rows.append([name, *_estimate(one, shown), f"{one['failed']:,}/{one['trials']:,}", cost, *each])
    return rows, summary, (0, 1) if shown["is_a_share"] else _span(summary.values())


def _differences(shown: Shown) -> tuple[list[list[str]], dict[str, Any], Span]:
    rows = [["Paired", "Difference", "Interval", "Cases won/lost/tied", ""]]
    for name, one in shown["differences"].items():
        tally = f"{one['wins']:,}/{one['losses']:,}/{one['ties']:,}"
        rows.append([f"{name} vs {one['against']}", *_estimate(one, shown, "+"), tally, _verdict(one, shown)[0]])
    reach = max(map(abs, _span(shown["differences"].values())))
    return rows, shown["differences"], (-reach, reach)


def _verdict(difference: dict[str, Any], shown: Shown) -> tuple[str, str]:
    if not shown["is_complete"]:
        return "incomplete", "unclear"
    if difference["low"] > 0:
        return "better", "completed"
    return ("worse", "failed") if difference["high"] < 0 else ("no clear difference", "unclear")


def _estimate(one: dict[str, Any], shown: Shown, sign: str = "") -> tuple[str, str]:
    mean, low, high = (_number(one[key], shown, sign) for key in ("mean", "low", "high"))
    return mean, f"{low} to {high}" if math.isfinite(one["low"]) else "unknown"


def _number(number: float, shown: Shown, sign: str = "") -> str:
    return f"{number:{sign}.3f}" if shown["is_a_share"] else f"{number:{sign},.4g}"


def _span(estimates: Iterable[dict[str, Any]]) -> Span:
    ends = [one[key] for one in estimates for key in ("mean", "low", "high") if math.isfinite(one[key])]
    return (min(ends), max(ends)) if min(ends) < max(ends) else (ends[0] - 1, ends[0] + 1)


def _shares(one: dict[str, Any], span: Span) -> list[float]:
    """Where the interval's start, the mean and the interval's end are on the axis, from 0 to 1."""
    return [min(1, max(0, (one[key] - span[0]) / (span[1] - span[0]))) for key in ("low", "mean", "high")]


def _text_table(rows: list[list[str]], estimates: dict[str, Any], span: Span, origin: float | None = None) -> list[str]:
    left, right = (f"{end:.2g}" for end in span)
    charts = [f"{left}{right:>{_CHART_CHARS + 2 - len(left)}}"]
    for one in estimates.values():
        low, mean, high = (round(share * (_CHART_CHARS - 1)) for share in _shares(one, span))
        marks = ["-" if low <= at <= high else " " for at in range(_CHART_CHARS)]
        if origin is not None:
            marks[_CHART_CHARS // 2] = "|"
        marks[mean] = "o"
        charts.append(f"[{''.join(marks)}]")
    cells = [[one_line(row[0], 60), *row[1:3], chart, *row[3:]] for row, chart in zip(rows, charts, strict=True)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _table(
    rows: list[list[str]], estimates: dict[str, Any], span: Span, tones: dict[str, str], origin: float | None = None
) -> Html:
    ticks = [span[0], *([] if origin is None else [origin]), span[1]]
    places = ("left", "right") if origin is None else ("left", "center", "right")
    labels = [tag("span", f"{at:.2g}", style=f"flex:1;text-align:{to}") for at, to in zip(ticks, places, strict=True)]
    axis = tag("div", labels, style="display:flex;width:200px")
    charts = [axis, *(_whisker(_shares(one, span), tones[name], origin is not None) for name, one in estimates.items())]

    def line(kind: str, cells: Sequence[str], chart: Html, style: str) -> Html:
        parts = [tag("b", cells[0]) if kind == "td" else cells[0], *cells[1:3], chart, *cells[3:]]
        made = [tag(kind, part, style=f"{_CELL};text-align:left;{style}") for part in parts]
        return tag("tr", made, style="background:none")

    lines = [line("td", cells, chart, "") for cells, chart in zip(rows[1:], charts[1:], strict=True)]
    head = line("th", rows[0], axis, f"{QUIET};font-weight:400")
    table = tag("table", head, lines, style="border-collapse:collapse;font-size:13px;margin:6px 0;table-layout:auto")
    return tag("div", table, style="overflow-x:auto")


def _whisker(shares: list[float], tone: str, with_origin: bool) -> Html:
    """Boxes in a row, since a notebook that is not trusted loses its SVG."""
    (low, mean, high), ink = shares, colour(tone)
    pieces = [
        tag("div", style=f"width:{100 * low:.1f}%"),
        tag("div", style=f"width:{100 * (mean - low):.1f}%;height:3px;background:{ink}"),
        tag("div", style=f"min-width:10px;height:10px;border-radius:5px;background:{ink}"),
        tag("div", style=f"width:{100 * (high - mean):.1f}%;height:3px;background:{ink}"),
        tag("div", style=f"width:{100 * (1 - high):.1f}%"),
    ]
    row = tag("div", pieces, style="display:flex;align-items:center;width:200px;min-width:200px;height:18px")
    half = f"width:{100 if with_origin else 200}px;height:18px;border-right:1px solid rgba(128,128,128,.7)"
    return tag("div", tag("div", row, style=half), style="width:200px;background:rgba(128,128,128,.12)")


def _failures(shown: Shown) -> list[str]:
    failures = shown["failures"]
    lines = [f"{number:,} of {name} failed: {one_line(cause, 600)}" for name, cause, number in failures[:_CAUSES]]
    others = sum(number for _, _, number in failures[_CAUSES:])
    return lines + [f"… and {others:,} failed of other causes"] * bool(others)


def _groups(shown: Shown) -> list[tuple[str, dict[str, Any]]]:
    split, others = shown["disagreements"], shown["others"]
    alike = " alike for all variants" * (len(shown["summary"]) > 1)
    groups = [
        (f"The variants disagree on {count(split['count'], 'case')}", split),
        (f"{count(others['count'], 'case')} fell short{alike}", others),
    ]
    return [(title, group) for title, group in groups if group["count"]]


def _more(group: dict[str, Any], listed: int) -> list[str]:
    return [f"… and {group['count'] - listed:,} more in the rows"] * (group["count"] > listed)


def _means(case: dict[str, Any], shown: Shown) -> str:
    return " · ".join(f"{name} {mean:.3g}" for name, mean in case["means"].items())


def _case_html(case: dict[str, Any], shown: Shown) -> Html:
    summary = [tag("b", one_line(case["name"], 60)), f" {_means(case, shown)} ", quiet(one_line(case["prompt"], 80))]
    expected = "expected" in case and tag("div", "Expected ", tag("span", brief(case["expected"]), style=MONO))
    trials = [_trial_html(trial, shown) for trial in case["trials"]]
    return fold(summary, expected, tag("div", trials, style="display:flex;flex-wrap:wrap;gap:10px;margin:4px 0 10px"))


def _trial_html(trial: dict[str, Any], shown: Shown) -> Html:
    repeat = f", repeat {trial['repeat']}" * (shown["repeats"] > 1)
    command = f"hostbridge sessions view {trial['session']} --agent {trial['child'].rlm_child_id}"
    return tag(
        "div",
        tag(
            "div",
            tag("b", trial["variant"]),
            f"{repeat}: score {trial['score']:.3g} ",
            trial["error"] and badge("failed"),
        ),
        trial["error"] and block(clip(trial["error"], 2000), "failed"),
        [block(f"{key}: {brief(note)}") for key, note in trial["notes"].items()],
        trial["transcript"] and agent_html(trial["transcript"]),
        tag("div", command, style=f"{MONO};{QUIET}"),
        style="flex:1 1 380px;min-width:0;padding:6px 10px;border:1px solid rgba(128,128,128,.25);border-radius:6px",
    )


def brief(value: Any) -> str:
    short = reprlib.Repr()
    short.maxstring, short.maxother, short.maxlist, short.maxdict = 600, 600, 30, 30
    return clip(short.repr(value), 4000)
