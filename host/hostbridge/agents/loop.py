"""The agent loop. A step is one model call and its cells; a turn is the steps up to an answer."""

import asyncio
import contextlib
import json
from typing import TYPE_CHECKING, Any

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..models.base import TOOL_NAME, Message, Prompt, ToolCall
from ..models.calls import prompt_size
from ..models.catalog import LOCAL
from .agent import Agent, Task
from .code import code_of, fenced_code, message_text
from .workbench import Workbench

if TYPE_CHECKING:
    from ..host import Host

_SHOWN_CHARS = 400
_SHORTEST_TRANSCRIPT = 1000


class Loop:
    def __init__(self, host: "Host", agent: Agent, task: Task) -> None:
        self.host = host
        self.agent = agent
        self.task = task
        self.bench = Workbench(host, agent, task)
        self.messages: list[Message] = []  # since the last summary; the store has them all
        self.to_tell: list[str] = []  # before the next model call, once every tool call is answered
        self.news = asyncio.Event()  # wakes it while it idles
        self.finished = False  # `finish` was called in this turn
        self._local = task.model.startswith(LOCAL)
        self._fenced = (host.config.agents.action or ("fence" if self._local else "tool")) == "fence"
        self._system = ""
        self._counted = (0, 0)  # the provider's last count of tokens, and the prompt's size at that point
        self._steps = 0

    async def run(self, follow_up: str | None = None) -> None:
        """Work until the agent has given its last answer, which is then in the store."""
        host = self.host
        self._system = self._system_prompt()
        self.bench.start()
        if not self.messages:
            self.say(self.task_text())
        if follow_up:
            await self._act(self.unanswered())
            self.say(follow_up)
        while True:
            await self._turn()
            await self.bench.start()  # an agent whose runtime never came up has no ordinary answer
            while self._answered():
                self.news.clear()
                for family in host.families:
                    await family.after_turn(self)
                if self._answered() and not self.news.is_set() and not await self._idle():
                    self.agent.closing = True  # in this same turn of the loop, so that no message is lost
                    return
            self.finished, self._steps = False, 0

    def say(self, text: str) -> None:
        self.add(Message("user", text))

    def add(self, message: Message) -> None:
        if message.role == "summary":
            self.messages, self._counted = [], (0, 0)
        self.messages.append(message)
        self.host.recorder.message(self.agent.id, message)

    async def finish(self, value: Any) -> None:
        if problem := await self._misfit(value):
            raise HostError(f"the answer does not fit output_schema: {problem}", "invalid_result")
        self.host.recorder.answer(self.agent.id, value)
        self.finished = True

    async def reflect(self, template: str, **facts: Any) -> str:
        """A plain model call about this conversation, whose middle is cut until the model can take it."""
        host, agent = self.host, self.agent
        agent.step = template
        transcript = "\n\n".join(f"[{message.role}]\n{message_text(message)}" for message in self.messages)
        while True:
            prompt = Prompt("", [Message("user", host.prompts.render(template, transcript=transcript, **facts))])
            try:
                reply = await host.models.complete(self.task.model, prompt, agent.id, agent.charge)
            except HostError as error:
                if error.code != "context_overflow" or len(transcript) < _SHORTEST_TRANSCRIPT:
                    raise
                transcript = clip(transcript, len(transcript) // 2)
            else:
                if not reply.message.text.strip():
                    raise HostError(f"the model's reply to the {template} prompt was empty", "model_error")
                return reply.message.text.strip()

    def task_text(self) -> str:
        task = self.task
        schema = task.output_schema is not None and json.dumps(task.output_schema)
        context = task.context and task.context.description
        return self.host.prompts.render("task", prompt=task.prompt, context=context, output_schema=schema)

    def estimated_tokens(self) -> int:
        tokens, size = self._counted
        return tokens + (prompt_size(self._prompt()) - size) // 4

    def unanswered(self) -> list[ToolCall]:
        answered: set[str | None] = set()
        for message in reversed(self.messages):
            if message.role == "assistant":
                return [call for call in message.calls if call.id not in answered]
            answered.add(message.call_id)
        return []

    async def _turn(self) -> None:
        while not self._answered():
            if calls := self.unanswered():
                await self._act(calls)
            else:
                await self._step()

    def _answered(self) -> bool:
        return self.messages[-1].final and not self.unanswered()

    async def _step(self) -> None:
        host, agent = self.host, self.agent
        if self._steps >= (limit := host.config.agents.max_turns):
            raise HostError(f"the agent gave no answer in {limit} model calls (agents.max_turns)", "max_turns")
        self._steps += 1
        while self.to_tell:
            self.say(self.to_tell.pop(0))
        for family in host.families:
            await family.before_step(self)
        if (starting := self.bench.start()).done():
            starting.result()  # no call is paid for if the runtime is known to have failed
        agent.step, agent.text = f"step {self._steps}", ""
        try:
            message = await self._ask_model()
        except HostError as error:
            if error.code != "context_overflow" or not any([await family.make_room(self) for family in host.families]):
                raise
            return
        if self._fenced and not message.calls:
            code, left_open = fenced_code(message.text)
            message.fenced, message.truncated = True, message.truncated or left_open
            if code.strip():
                message.calls = [ToolCall(f"cell-{self.bench.cells + 1}", TOOL_NAME, json.dumps({"code": code}))]
        if message.truncated:
            self.add(Message("assistant", message.text))
            self.say(host.prompts.notice("truncated"))
        elif message.calls:
            self.add(message)
        else:
            await self._take_as_answer(message)

    async def _ask_model(self) -> Message:
        agent, prompt = self.agent, self._prompt()
        size = prompt_size(prompt)
        tokens, counted_size = self._counted

        def on_text(text: str) -> None:
            agent.text = (agent.text + text)[-_SHOWN_CHARS:]

        bound = tokens + max(0, size - counted_size)
        reply = await self.host.models.complete(self.task.model, prompt, agent.id, agent.charge, on_text, bound)
        if reply.input_tokens is not None:
            self._counted = reply.input_tokens + (reply.output_tokens or 0), size
        return reply.message

    async def _take_as_answer(self, message: Message) -> None:
        value: Any = message.text.strip()
        problem = None
        if value and self.task.output_schema is not None and (problem := await self._misfit(value)):
            with contextlib.suppress(HostError):
                bare = value.strip("`").removeprefix("json")
                value = values.loads(f'{{"value": {bare}}}'.encode(errors="replace"))["value"]
                problem = await self._misfit(value)
        message.final = bool(message.text.strip()) and not problem
        if message.final:
            self.host.recorder.answer(self.agent.id, value)
        self.add(message)
        if not message.final:
            self.say(self.host.prompts.notice("misfit" if problem else "empty", problem=problem))

    async def _act(self, calls: list[ToolCall]) -> None:
        notice, config = self.host.prompts.notice, self.host.config.agents
        fenced = self.messages[-1].fenced
        for call in calls:
            code = None
            if self.finished:
                text = notice("skipped")
            elif (code := code_of(call)) is None:
                text = notice("bad_call")
            else:
                cell = await self.bench.execute(code, call.id)
                output = clip(cell.transcript().rstrip(), config.max_output_chars)
                if cell.error and not output:
                    output = f"{cell.error.type}: {cell.error.message}"
                timeout_s = cell.status == "timeout" and f"{config.cell_timeout_s:g}"
                text = notice("output", output=output, fenced=fenced, finished=self.finished, timeout_s=timeout_s)
                if cell.lost_state:
                    text += f"\n{self.bench.loss_notice('')}"
            self.add(Message("tool", text, call_id=call.id, fenced=fenced, final=self.finished, ran=code is not None))

    async def _idle(self) -> bool:
        """Wait for a family's next word. False if none will come, or the agent has called `finish`."""
        waits = [family.seconds_until_news(self.agent) for family in self.host.families]
        seconds = min((wait for wait in waits if wait is not None), default=None)
        if seconds is None or self.finished:
            return False
        self.agent.step = "idle"
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.news.wait(), seconds)
        return True

    async def _misfit(self, value: Any) -> str | None:
        schema = self.task.output_schema
        return None if schema is None else await self.host.schemas.check_value(schema, value)

    def _prompt(self) -> Prompt:
        briefings = (family.briefing(self.agent) for family in self.host.families)
        system = "\n\n".join(filter(None, [self._system, *briefings]))
        return Prompt(system, list(self.messages), not self._fenced, self.task.thinking)

    def _system_prompt(self) -> str:
        host, plan = self.host, self.agent.broker.plan
        config = host.config.agents
        return host.prompts.render(
            "system",
            action="fence" if self._fenced else "tool",
            compact=self._local,
            runtime=self.task.runtime,
            depth=self.agent.depth,
            can_recurse=self.agent.depth < config.max_depth and "rlm.ask" in plan.handlers,
            can_call_models="rlm.llm" in plan.handlers,
            network=config.network,
            read=config.read,
            write=config.write,
            packages=host.config.sandbox.packages,
            skills=host.skills.index() if "skills.read" in plan.handlers else [],
            **host.prompts.offers(plan, host.built_in),
        )
