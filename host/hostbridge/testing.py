"""Test a skill or a handler with no key: a scripted model, and pytest fixtures around a real session.

In `conftest.py`: `pytest_plugins = ["hostbridge.testing"]`.
"""

import asyncio
import contextlib
import inspect
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from .app.session import Session
from .models.base import ModelError, OnText
from .records.messages import TOOL_NAME, Message, Prompt, Reply, ToolCall


class Code(str):
    """A scripted reply that runs this Python, as a tool call or in a fence, whichever the agent uses."""


Script = Sequence[str] | Callable[[Prompt], str | Awaitable[str]]


class ScriptedModel:
    """Stands in for a model: `Session(model=ScriptedModel([Code("finish(len(context))")]))`.

    A list gives each agent its n-th item at its n-th step. A function is given each Prompt. `prompts`
    keeps all that were sent. A token is four bytes here, and costs nothing.
    """

    context_tokens: int | None = None

    def __init__(self, script: Script, name: str = "scripted:model", delay_s: float = 0) -> None:
        self.name = name
        self.prompts: list[Prompt] = []
        self._script = script
        self._delay_s = delay_s

    async def complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        """The script's reply to this prompt. Raises ModelError if a list has run out."""
        self.prompts.append(prompt)
        await asyncio.sleep(self._delay_s)
        step = sum(message.role == "assistant" for message in prompt.messages)
        if callable(self._script):
            said = self._script(prompt)
            text = await said if inspect.isawaitable(said) else said
        elif step < len(self._script):
            text = self._script[step]
        else:
            raise ModelError(f"the script has no reply {step + 1}; the model was last told: {prompt.messages[-1].text}")
        message = Message("assistant", str(text))
        if isinstance(text, Code) and prompt.with_tool:
            message = Message("assistant", "", [ToolCall(f"call-{step}", TOOL_NAME, json.dumps({"code": text}))])
        elif isinstance(text, Code):
            message = Message("assistant", f"````python\n{text}\n````")
        if on_text:
            on_text(text)
        return Reply(message, prompt.size() // 4, message.size() // 4)

    def cost(self, reply: Reply) -> float | None:
        """Nothing, so that it also works under `budget.usd`."""
        return 0.0

    async def close(self) -> None:
        """It holds nothing."""


with contextlib.suppress(ImportError):  # the model is also of use without pytest
    import pytest
    import pytest_asyncio

    @pytest_asyncio.fixture
    async def open_session(
        tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
    ) -> AsyncIterator[Callable[..., Awaitable[Session]]]:
        """`await open_session(**keywords)` opens a Session that the test's end closes.

        It has an empty store of its own, and reads no configuration of yours unless given `config=`.
        """
        home: Path = tmp_path_factory.mktemp("hostbridge")
        (home / "empty.toml").touch()
        for name in [name for name in os.environ if name.startswith("HOSTBRIDGE_") and name != "HOSTBRIDGE_CACHE"]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOSTBRIDGE_HOME", str(home))
        monkeypatch.setenv("HOSTBRIDGE_CONFIG", str(home / "empty.toml"))
        async with contextlib.AsyncExitStack() as exits:

            async def open_one(*args: Any, **keywords: Any) -> Session:
                return await exits.enter_async_context(Session(*args, **keywords))

            yield open_one
