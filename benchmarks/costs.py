"""Dollars, rate limits and CPU beside rlms: `python benchmarks/costs.py [JOB ...]`. Needs the `bench` extra.

The provider is simulated and the model is scripted. Both run in this process, and each contender in one of its own.
"""

import asyncio
import contextlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil
from run import isolate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from model_server import ModelServer, Say
from model_server.limits import Limits
from model_server.models import model_named

MODEL = "claude-sonnet-4-6"
DELAY_S = 0.2
STEPS, PRINTED = 20, 8000
RULES = ("A rule that every item is judged by.\n" * 600)[:19_999] + "\n"
SUMMARY = "So far, so good. " * 60
MARKED_RULES = {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}


def items(count, length=0):
    return [f"Item {n}.".ljust(length, "x") for n in range(count)]


def verdicts(count):
    return [f"Seen: {item}" for item in items(count)]


# The scripted model. It gives the right answer only if it was shown all that the job says it must read.


def shown(asked):
    return "\n".join(block.text for block in asked.blocks)


def run_code(asked, code="", answer=None):
    """In the contender's own convention: a tool call for hostbridge, a fenced block for rlms."""
    if asked.body.get("tools"):
        return Say(code=code + (f"finish({answer})" if answer else ""))
    ending = f"answer['content'] = {answer}\nanswer['ready'] = True" if answer else ""
    return f"```repl\n{code}{ending}\n```"


def agent_script():
    step, unread = 0, ""

    def script(asked):
        nonlocal step, unread
        if unread not in shown(asked):
            return run_code(asked, answer="'An output was cut.'")
        if asked.last.startswith("Summarize your progress"):
            unread = ""
            return SUMMARY
        step += 1
        unread = f"{step:04}" * (PRINTED // 4)
        return run_code(asked, f"print('{step:04}' * {PRINTED // 4})\n", "'Done.'" if step == STEPS else None)

    return script


def call_script(rules=""):
    def script(asked):
        text = shown(asked)
        return "Seen: " + re.search(r"Item \d+\.", text)[0] if rules.strip() in text else "No rules."

    return script


def child_script():
    def script(asked):
        if "Delegate." in asked.task:
            return run_code(asked, "import json\n", "json.dumps(rlm_query_batched(context))")
        return run_code(asked, answer="'Seen: ' + context" if RULES.strip() in shown(asked) else "'No rules.'")

    return script


# The contenders. Each is a context manager that gives a function, which does the job and returns the answers.


@contextlib.asynccontextmanager
async def ours(expression, prompts=()):
    from hostbridge import Session

    async with Session(model=f"anthropic:{MODEL}") as session:
        await session.execute(f"import json\nrules, prompts = {RULES!r}, {prompts!r}")

        async def work():
            ran = await session.execute(f"answers = {expression}")
            assert ran.status == "ok", ran.transcript()
            printed = await session.execute("print(json.dumps(answers, default=repr))")
            return json.loads("".join(output["text"] for output in printed.outputs))

        yield work


def our_calls(prompts):
    return partial(ours, "await rlm.llm(prompts, return_exceptions=True)", prompts)


def theirs(function, *arguments, **options):
    @contextlib.asynccontextmanager
    async def contender():
        sys.modules["tiktoken"] = None  # it would download a vocabulary; without it, rlms counts characters
        import rlm  # noqa: F401  (before the clock starts)

        yield partial(asyncio.to_thread, function, *arguments, **options)

    return contender


def backend():
    return {"model_name": MODEL, "api_key": os.environ["ANTHROPIC_API_KEY"]}


def rlms(**options):
    from rlm import RLM

    return RLM("anthropic", backend(), orchestrator=False, **options)  # the shorter of its two system prompts


def rlms_agent(compact_at_tokens=None):
    from rlm.utils.token_utils import get_context_limit

    share = (compact_at_tokens or 0) / get_context_limit(MODEL)
    options = {"compaction": True, "compaction_threshold_pct": share} if share else {}
    return [rlms(**options).completion("", "Go.").response]


def rlms_calls(prompts, in_flight=16, retries=None, lead=False):
    """With `lead`, the first prompt goes alone, so that the others can read what it has cached."""
    from rlm.clients import get_client
    from rlm.core.lm_handler import LMHandler
    from rlm.environments.local_repl import LocalREPL

    client = get_client("anthropic", backend())
    if retries:  # rlms does not pass this option on to Anthropic's SDK
        client.async_client.max_retries = retries
    handler = LMHandler(client, batch_max_concurrent=in_flight)
    repl = LocalREPL(handler.start(), context_payload=prompts)  # left running: to stop takes up to half a second
    code = "[llm_query(context[0]), *llm_query_batched(context[1:])]" if lead else "llm_query_batched(context)"
    return repl.execute_code(f"answers = {code}").locals["answers"]


def rlms_children(prompts):
    """Children inherit the system prompt. Rules in their own prompt would cost each a second call, to print them."""
    from rlm.utils.prompts import RLM_SYSTEM_PROMPT

    root = rlms(max_depth=2, max_concurrent_subcalls=16, custom_system_prompt=RLM_SYSTEM_PROMPT + RULES)
    return json.loads(root.completion(prompts, "Delegate.").response)


def rlms_marked_children(prompts):
    """Sub-calls cannot carry a marker, so each item gets an RLM of its own."""

    def child(prompt):
        return rlms(user_prologue=[MARKED_RULES]).completion(prompt).response

    with ThreadPoolExecutor(8) as threads:
        return [child(prompts[0]), *threads.map(child, prompts[1:])]


def marked(prompt):
    return [{"role": "user", "content": [MARKED_RULES, {"type": "text", "text": prompt}]}]


# The jobs, and what is reported of each.


@dataclass
class Job:
    title: str
    script: Callable  # makes the model's script
    expected: list
    contenders: dict  # hostbridge first
    report: Callable
    limits: dict | None = None
    rounds: int = 1  # only the last is timed


@dataclass
class Outcome:
    server: ModelServer
    lost: int
    seconds: float
    cpu_s: float


def repriced(bill, read=0, written=0):
    bill = replace(bill, cache_read_tokens=read, cache_write_tokens=written, long_write_tokens=0)
    bill.price(model_named(MODEL))
    return bill.usd


def dollars(job, outcome, our):
    bill = outcome.server.bill
    return (
        f"${bill.usd:.3f} for {len(outcome.server.requests)} calls, {bill.usd / repriced(bill):.3f} of their uncached "
        f"price; hostbridge pays {our.server.bill.usd / bill.usd:.2f} of this"
    )


def agent_dollars(job, outcome, our):
    if outcome is not our:
        return dollars(job, outcome, our)
    bill, last = outcome.server.bill, outcome.server.requests[-1].tokens
    perfect = repriced(bill, read=bill.input_tokens - last, written=last)  # each token is written once, then read
    return f"{dollars(job, outcome, our)}; {bill.usd / perfect:.3f}x perfect caching"


def pace(job, outcome, our):
    """The floor is the time until the bucket has refilled enough for the last item, and that item's reply."""
    server, limits = outcome.server, job.limits
    taken, refused = len(server.requests), len(server.rejected)
    each = server.bill.input_tokens / taken if "tokens" in limits else 1
    size = limits.get("tokens") or limits["requests"]
    floor_s = (each * len(job.expected) / size - 1) * limits["period_s"] + DELAY_S
    over = "" if outcome.lost else f", {outcome.seconds / floor_s:.2f}x the floor of {floor_s:.1f} s"
    return f"{outcome.seconds:.1f} s{over}; {refused / (taken + refused):.0%} of requests refused"


def cpu(job, outcome, our):
    return f"{outcome.cpu_s / len(job.expected) * 1000:.2f} ms of CPU a call; {outcome.seconds:.1f} s"


def limited(title, prompts, **limits):
    contenders = {
        "hostbridge": our_calls(prompts),
        "rlms": theirs(rlms_calls, prompts),
        "rlms, 100 retries": theirs(rlms_calls, prompts, retries=100),
        "rlms, 100 retries, 4 at once": theirs(rlms_calls, prompts, in_flight=4, retries=100),
    }
    return Job(title, call_script, verdicts(len(prompts)), contenders, pace, limits)


JOBS = {
    "agent": Job(
        f"An agent of {STEPS} steps",
        agent_script,
        ["Done."],
        {
            "hostbridge": partial(ours, "[await rlm.ask('Go.')]"),
            "rlms": theirs(rlms_agent),
            **{f"rlms, compacting at {n:,} tokens": theirs(rlms_agent, n) for n in (2000, 4000, 8000)},
        },
        agent_dollars,
    ),
    "calls": Job(
        "100 plain calls that share 20,000 characters",
        partial(call_script, RULES),
        verdicts(100),
        {
            "hostbridge": our_calls([RULES + item for item in items(100)]),
            "rlms": theirs(rlms_calls, [RULES + item for item in items(100)]),
            "rlms, with the caller's cache markers": theirs(rlms_calls, list(map(marked, items(100))), lead=True),
        },
        dollars,
    ),
    "children": Job(
        "100 sub-agents that share 20,000 characters",
        child_script,
        verdicts(100),
        {
            "hostbridge": partial(ours, "await rlm.map(rules, prompts, return_exceptions=True)", items(100)),
            "rlms": theirs(rlms_children, items(100)),
            "rlms, with the caller's cache markers": theirs(rlms_marked_children, items(100)),
        },
        dollars,
    ),
    "requests": limited("250 calls at 10 requests a second", items(250), requests=10, period_s=1),
    "tokens": limited("340 calls of 1,000 tokens at 240,000 a minute", items(340, 4000), tokens=240_000, period_s=60),
    "cpu": Job(
        "1,000 short calls, 64 at once",
        call_script,
        verdicts(1000),
        {"hostbridge": our_calls(items(1000)), "rlms": theirs(rlms_calls, items(1000), in_flight=64)},
        cpu,
        rounds=2,
    ),
}


def cpu_seconds():
    """Of this process and all below it."""
    total, root = 0, psutil.Process()
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


async def contend(job, contender):
    """In the contender's process."""
    import anthropic  # noqa: F401  (both use it, and neither is timed for the import)

    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    async with job.contenders[contender]() as work:
        for _ in range(job.rounds):
            used, began = cpu_seconds(), time.perf_counter()
            answers = await work()
            seconds, cpu_s = time.perf_counter() - began, cpu_seconds() - used
    lost = sum(answer != right for answer, right in zip(answers, job.expected, strict=True))
    print(json.dumps([lost, seconds, cpu_s]), file=reports, flush=True)


async def measure(name, contender):
    job = JOBS[name]
    async with ModelServer(job.script(), DELAY_S, Limits(**job.limits or {})) as server:
        command = [sys.executable, __file__, "--contend", name, contender]
        environment = os.environ | server.environment()
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, env=environment)
        printed, _ = await process.communicate()
    if process.returncode:
        sys.exit(f"{contender} failed at the job {name!r}")
    return Outcome(server, *json.loads(printed))


async def main(names):
    if unknown := set(names) - JOBS.keys():
        sys.exit(f"no such job: {', '.join(unknown)}. There are: {', '.join(JOBS)}")
    for name in names or JOBS:
        job, our = JOBS[name], None
        print(job.title, flush=True)
        for contender in job.contenders:
            outcome = await measure(name, contender)
            our = our or outcome
            print(f"  {contender}: {outcome.lost} wrong or lost; {job.report(job, outcome, our)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        asyncio.run(contend(JOBS[sys.argv[2]], sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as home:
            isolate(home)
            asyncio.run(main(sys.argv[1:]))
