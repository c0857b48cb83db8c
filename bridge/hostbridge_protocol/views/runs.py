"""A Run's response, as it crosses the bridge: its result, receipts, changed files and timing."""

import reprlib
from typing import Any

from ..text import clip, plain
from .markup import CLIPPED, MONO, ROW, Bundle, Html, badge, block, card, count, fold, quiet, tag

_MOST_ROWS = 50
_brief = reprlib.Repr()
vars(_brief).update(maxdict=40, maxlist=40, maxstring=2000, maxother=400, maxlong=400)


def run_bundle(response: dict[str, Any], with_output: bool = True, raised: bool = False) -> Bundle:
    """An error that is `raised` is shown below this, so only the lines that led to it are here."""
    status, error, receipts, workspace = (response[key] for key in ("status", "error", "receipts", "workspace"))
    facts = f"{response['metrics'].get('total_ms', 0):,.1f} ms · {count(len(receipts), 'host call')}"
    if response["effects"] != "not_started":
        facts += f" · effects {response['effects']}"
    outcome = _failure(error) if error else clip(_brief.repr(response["result"]), 4000)
    if error and raised:
        before = outcome.rpartition(_failure(error | {"traceback": ""}).partition("\n")[0])[0]
        outcome = before.rpartition("\n")[0].rstrip()  # the error's line may begin with its module
    marks = (("+", workspace["added"]), ("~", workspace["modified"]), ("-", workspace["deleted"])) if workspace else ()
    changes = [f"{mark} {name}" for mark, names in marks for name in names]
    shown = [
        *changes[:_MOST_ROWS],
        *_more(changes),
        *([f"capsule: {workspace['capsule']}"] if workspace and workspace["capsule"] else []),
    ]
    html = card(
        tag(
            "div",
            tag("b", "Sandbox"),
            badge(status),
            tag("span", style=CLIPPED),
            quiet(facts),
            style=ROW,
        ),
        [block(clip(text, 8000)) for text in (response["stdout"], response["stderr"]) if text and with_output],
        bool(outcome) and block(outcome, "error" if error else "ok"),
        bool(receipts)
        and fold(
            count(len(receipts), "receipt"),
            [_receipt(receipt) for receipt in receipts[:_MOST_ROWS]],
            _more(receipts),
        ),
        bool(shown) and fold(count(len(changes), "changed file"), block("\n".join(shown)), is_open=True),
    )
    return {
        "text/plain": plain("\n".join([f"Sandbox {status} · {facts}", outcome, *shown])),
        "text/html": html,
    }


def _failure(error: dict[str, Any]) -> str:
    return error["traceback"] or ": ".join(filter(None, [error["type"], error["message"]]))


def _more(items: list[Any]) -> list[str]:
    return [f"… and {len(items) - _MOST_ROWS:,} more"] if len(items) > _MOST_ROWS else []


def _receipt(receipt: dict[str, Any]) -> Html:
    detail = " · ".join(filter(None, [receipt["code"], "dispatched" if receipt["dispatched"] else "never ran"]))
    return tag(
        "div", tag("span", receipt["capability"], style=MONO), badge(receipt["outcome"]), quiet(detail), style=ROW
    )
