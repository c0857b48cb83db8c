"""The agent loop. A step is one model call and its cells; a turn is the steps up to an answer."""

import asyncio
import contextlib
import json
from typing import TYPE_CHECKING, Any

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..models import fences
from ..models.base import TOOL_NAME, Message, Prompt, ToolCall
from ..models.calls import prompt_size
from ..runtimes.runner import Workbench
from . import verdict
from .agent import Agent, Task
from .briefing import Briefing
from .code import code_of, message_text
from .screen import screen

if TYPE_CHECKING:
    from ..app.host import Host

_SHOWN_CHARS = 400
_SHORTEST_TRANSCRIPT = 1000
_LARGE_CONTEXT_BYTES = 8 << 20


class Loop:
    briefing: Briefing  # once it runs

    def __init__(self, host: "Host", agent: Agent, task: Task) -> None:
        self.host = host
        self.agent = agent
        self.task = task
        self.bench = Workbench(host, agent, task)
        self.messages: list[Message] = []  # since the last summary; the store has them all
        self.to_tell: list[str] = []  # before the next model call, once every tool call is answered
        self.news = asyncio.Event()  # wakes it while it idles
        self.finished = False  # `finish` has given this turn's answer
        self._settled = False  # this turn has its answer, from `finish` or as a reply
        self._finishing = asyncio.Lock()
        self._counted = (0, 0)  # the provider's last count of tokens, and the prompt's size at that point
        self._steps = 0  # of this turn, and of those that it continues
        self._last_step = host.config.agents.max_turns
        self._continues = False
        self._refused: str | None = None
        self._dropped_blocks = False

    async def run(self, follow_up: str | None = None) -> None:
        """Work until the agent has given its last answer, which is then in the store."""
        host = self.host
        self.bench.start()
        self.briefing = await Briefing.of(host, self.agent, self.task)
        if not self.messages:
            self.say(self.briefing.task)
        self._settled = self.messages[-1].final
        self.finished = self._settled and self.messages[-1].role == "tool"
        if follow_up:
            await self._act(self.unanswered())
            self.say(follow_up)
            self._begin_turn()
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
            self._begin_turn()

    def prompt_again(self, text: str) -> None:
        """Start a turn that nobody asked for. All such turns in a row share one more `max_turns`."""
        self._continues = self._answered()
        self.say(text)

    def waits_for_news(self) -> bool:
        """Whether the agent idles after an answer that it gives as a reply."""
        return any(family.seconds_until_news(self.agent) is not None for family in self.host.families)

    def say(self, text: str) -> None:
        self.add(Message("user", text))

    def add(self, message: Message) -> None:
        if message.role == "summary":
            self.messages, self._counted = [], (0, 0)
        self.messages.append(message)
        self.host.recorder.message(self.agent.id, message)

    async def finish(self, value: Any) -> None:
        """The first answer of a turn that fits is final. A later one is dropped, and only ends its cell."""
        async with self._finishing:
            if self._settled:
                return
            if problem := await self._misfit(value):
                raise HostError(f"the answer does not fit output_schema: {problem}", "invalid_result")
            self.host.recorder.answer(self.agent.id, value)
            self.finished = self._settled = True
            self.bench.hurry()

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

    def _begin_turn(self) -> None:
        most = self.host.config.agents.max_turns
        self._steps = self._steps if self._continues else 0
        self._last_step = min(self._steps + most, 2 * most)
        self.finished = self._settled = self._continues = False

    async def _turn(self) -> None:
        while not self._answered():
            if calls := self.unanswered():
                await self._act(calls)
            elif self.finished:  # by a thread or a task that outlived its cell
                self.add(Message("user", self.host.prompts.notice("finished_late"), final=True))
            else:
                await self._step()

    def _answered(self) -> bool:
        return self.messages[-1].final and not self.unanswered()

    async def _step(self) -> None:
        host, agent = self.host, self.agent
        if self._steps >= self._last_step:
            what = "gave no answer" if self._last_step == host.config.agents.max_turns else "did not meet its goal"
            raise HostError(f"the agent {what} in {self._steps} model calls (agents.max_turns)", "max_turns")
        self._steps += 1
        while self.to_tell:
            self.say(self.to_tell.pop(0))
        for family in host.families:
            await family.before_step(self)
        if self._steps == self._last_step and len(self.messages) > 1:
            self.say(host.prompts.notice("last_turn"))
        # No call is paid for if the runtime is known to have failed, or may yet fail to hold the context.
        starting, context = self.bench.start(), self.task.context
        if starting.done() or (context and context.size > _LARGE_CONTEXT_BYTES):
            await starting
        agent.step, agent.text = f"step {self._steps}", ""
        try:
            message = await self._ask_model()
        except HostError as error:
            if self.finished:
                return
            if error.code != "context_overflow" or not any([await family.make_room(self) for family in host.families]):
                raise
            return
        async with self._finishing:
            await self._take(message)

    async def _take(self, message: Message) -> None:
        refused, self._refused = self._refused, None
        if message.calls and not message.truncated:
            self.add(message)
            return
        situation = verdict.Situation(
            fenced=self.briefing.fenced,
            has_called=any(earlier.calls and not earlier.fenced for earlier in self.messages),
            seen_context=self.briefing.shows_all or self.bench.has_shown_context,
            children_at_work=bool(self.agent.working_children())
            and not any(family.keeps_alive(self.agent) for family in self.host.families),
            refused=refused,
        )
        match verdict.judge(message, situation):
            case verdict.Run(cells, more):
                message.fenced = True
                message.calls = [
                    ToolCall(f"cell-{number}", TOOL_NAME, json.dumps({"code": code}))
                    for number, code in enumerate(cells, self.bench.cells + 1)
                ]
                self.add(message)
                self._dropped_blocks = more
            case verdict.Answer(text) if not self.finished:
                await self._take_as_answer(message, text)
            case verdict.AskAgain(notice) if not self.finished:
                self._refused = message.text.strip()
                self.add(Message("assistant", message.text) if message.truncated else message)
                self.say(self.host.prompts.notice(notice, fenced=self.briefing.fenced))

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

    async def _take_as_answer(self, message: Message, text: str) -> None:
        value: Any = text
        if problem := await self._misfit(text):
            blocks = fences.split(text)[0]
            with contextlib.suppress(HostError):
                bare = blocks[0].body if len(blocks) == 1 else text.strip("`").removeprefix("json")
                value = values.loads(f'{{"value": {bare}}}'.encode(errors="replace"))["value"]
                problem = await self._misfit(value)
        message.final = self._settled = not problem
        if message.final:
            self.host.recorder.answer(self.agent.id, value)
        self.add(message)
        if problem:
            self.say(self.host.prompts.notice("misfit", problem=problem))

    async def _act(self, calls: list[ToolCall]) -> None:
        notice, config = self.host.prompts.notice, self.host.config.agents
        fenced = self.messages[-1].fenced
        codes = [code_of(call) for call in calls]
        shown = failed = held = False
        for at, (call, code) in enumerate(zip(calls, codes, strict=True)):
            rest = [later for later in codes[at:] if later]
            held = held or (at > 0 and verdict.rests_on_a_guess(rest, fenced, shown, failed))
            ran = False
            if self.finished or held or code is None:
                text = notice("skipped" if self.finished else "held" if held else "bad_call")
            elif self.task.context and verdict.replaces_the_data(code):
                text, failed = notice("retyped_context"), True
            else:
                ran = True
                cell = await self.bench.execute(code, call.id)
                output = screen(cell, config.max_output_chars)
                shown, failed = shown or bool(output), failed or cell.status != "ok"
                timeout_s = cell.status == "timeout" and not self.finished and f"{config.cell_timeout_s:g}"
                text = notice("output", output=output, fenced=fenced, finished=self.finished, timeout_s=timeout_s)
                if cell.lost_state:
                    text += f"\n{self.bench.loss_notice('')}"
            if self._dropped_blocks and call is calls[-1] and not self.finished:
                text += f"\n{notice('made_up')}"
            self.add(Message("tool", text, call_id=call.id, fenced=fenced, final=self.finished, ran=ran))
        self._dropped_blocks = False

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
        return None if schema is None else await self.host.schemas.check_value(schema, value, formats=True)

    def _prompt(self) -> Prompt:
        briefings = (family.briefing(self.agent) for family in self.host.families)
        system = "\n\n".join(filter(None, [self.briefing.system, *briefings]))
        return Prompt(system, list(self.messages), not self.briefing.fenced, self.task.thinking)
