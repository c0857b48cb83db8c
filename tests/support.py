"""Small helpers that the tests share."""

import ast
import asyncio
import contextlib
import os
import re
import sys
import time
from pathlib import Path

import psutil

from hostbridge import ModelError
from hostbridge.testing import Code, ScriptedModel

ROOT = Path(__file__).parents[1]
TOOLS = str(Path(__file__).with_name("tools.py"))

CATCH = """
try:
    {}
except HostError as error:
    caught = (error.code, error.effects, str(error))
else:
    caught = "no error"
caught
"""


async def value(session, code):
    """The value of a cell that must succeed."""
    cell = await session.execute(code, timeout=120)
    assert cell.status == "ok", cell.transcript()
    return ast.literal_eval(cell.text) if cell.text else None


async def failure(session, statement):
    """The code, effects and message of the HostError that a statement must raise."""
    caught = await value(session, CATCH.format(statement))
    assert caught != "no error"
    return caught


async def stored(session, read):
    """What `read` finds in the store of an open session, given its History."""
    return await session._host.store.read(read)


async def capabilities(session):
    """The type of each request that the session has served."""
    return await stored(session, lambda history: [row.receipt.capability for row in history.receipts(session.id)])


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


async def spawn(*arguments, env=None, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    environment = {**os.environ, **(env or {})}
    return await asyncio.create_subprocess_exec(
        sys.executable, *map(str, arguments), env=environment, **pipes | options
    )


async def cli(*arguments, stdin=b"", **options):
    """The exit code, stdout and stderr of the `hostbridge` command."""
    process = await spawn("-m", "hostbridge", *arguments, **options)
    out, err = await process.communicate(stdin)
    return process.returncode, out.decode(), err.decode()


def obedient(**options):
    """A scripted model that runs its task as code, and gives up if that does not finish."""

    def script(prompt):
        if len(prompt.messages) > 1:
            raise ModelError(prompt.messages[-1].text)
        return Code(re.split("\n\n(?:`context` is|The answer must fit)", prompt.messages[0].text)[0])

    return ScriptedModel(script, **options)


def chatty(**options):
    """A scripted model that runs the first paragraph of each message as code, and replies with what that showed."""

    def script(prompt):
        last = prompt.messages[-1]
        if last.role == "tool":
            return f"It showed: {last.text}"
        code = last.text.partition("\n\n")[0]
        return code.removeprefix("Say: ") if code.startswith("Say: ") else Code(code)

    return ScriptedModel(script, **options)


def told(model):
    """All that a scripted model's last prompt held, but for its own words."""
    return "\n".join(message.text for message in model.prompts[-1].messages if message.role != "assistant")
