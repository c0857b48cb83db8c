"""`Session.evaluate`: the experiment that cells have, with its progress on one line of a terminal."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol.client.child import Child
from hostbridge_protocol.client.experiment import Experiment
from hostbridge_protocol.client.requests import OnEvent
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.experiments.design import Design
from hostbridge_protocol.experiments.report import Report
from hostbridge_protocol.text import one_line
from hostbridge_protocol.views.markup import usage_text

from .agent import SessionChild, SessionClient
from .host import Host


async def evaluate(host: Host, design: Design, fresh: bool) -> Report:
    async def child_of(facts: dict[str, Any], output_schema: Any) -> Child:
        agent = host.tree.agents[facts["rlm_child_id"]]
        child = SessionChild(agent, host, output_schema)
        if facts["has_files"]:
            await child.fetch_files()
        return child

    async def context(value: Any) -> dict[str, Any]:
        return {} if value is None else {"context_handle": (await host.contexts.put(value)).handle}

    with _progress() as show:
        return await Experiment(SessionClient(host, show), design, child_of).run(context, fresh)


@contextlib.contextmanager
def _progress() -> Iterator[OnEvent | None]:
    """A notebook redraws a line too. A log gets nothing."""
    stream, width = sys.stderr, shutil.get_terminal_size().columns - 1
    if not (stream.isatty() or type(stream).__module__.startswith("ipykernel")):
        yield None
        return

    def draw(line: str) -> None:
        print(f"\r{one_line(line, width):{width}}", end="\r" * (not line), file=stream, flush=True)

    def show(event: Envelope) -> None:
        if event.get("kind") == "tree":
            done = f"{event['done']:,} of {event['total']:,} done, {event['failed']:,} failed"
            draw(" · ".join([done, *event["waiting"], usage_text(event["usage"])]))

    try:
        yield show
    finally:
        draw("")
