"""A model and a runtime, talking. A step is one model call and its cells; a turn is the steps up to an answer."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip, one_line

from ..config import AgentsConfig
from ..models.base import OnText
from ..models.plain import Misfit, fitting
from ..records.events import Activity, Answered, Events, MessageAdded, Wrote
from ..records.messages import TOOL_NAME, Image, Message, Part, Prompt, Reply, Text, ToolCall
from ..runtimes.runner import CellRunner
from . import verdict
from .briefing import Briefing
from .code import code_of, message_text
from .execution import Execution, Recovered
from .prompting import Prompts
from .screen import pictures, screen
from .transcript import Transcript

_SHOWN_CHARS = 400
_SHORTEST_TRANSCRIPT = 1000
_MOST_REPEATS = 3

Complete = Callable[[Prompt, OnText | None], Awaitable[Reply]]


class Hooks:
    """What a conversation asks of the world around it. By itself it has none."""

    async def reminders(self) -> list[str]:
        """What the model must know from the start, and again after a summary or a resume."""
        return []

    async def before_step(self, conversation: "Conversation") -> None:
        """The model is about to be called."""

    async def make_room(self, conversation: "Conversation") -> bool:
        """The provider found the conversation too long. True if it is shorter now."""
        return False

    async def recover(self) -> Recovered:
        """The runtime is a new one."""
        return Recovered()

    def children(self) -> list[str]:
        return []

    def would_cancel_children(self) -> bool:
        """Whether an answer now would."""
        return False


class Conversation:
    """It borrows its runner: whoever lent that closes it. Its system prompt and earlier messages never change."""

    def __init__(
        self,
        complete: Complete,
        runner: CellRunner,
        briefing: Briefing,
        *,
        transcript: Transcript | None = None,
        limits: AgentsConfig | None = None,
        prompts: Prompts | None = None,
        misfit: Misfit | None = None,
        hooks: Hooks | None = None,
        events: Events | None = None,
        agent_id: str = "",
        stops_gently: bool = False,
    ) -> None:
        self.briefing = briefing
        self.finished = False  # `finish` has given this turn's answer
        self._complete = complete
        self._runner = runner
        self._limits = limits or AgentsConfig()
        self._prompts = prompts or Prompts(None)
        self._misfit = misfit
        self._hooks = hooks or Hooks()
        self._events = events or Events()
        self._agent_id = agent_id
        self._transcript = transcript or Transcript(lambda said: self._events.publish(MessageAdded(agent_id, said)))
        self._add = self._transcript.add
        self.execution = Execution(runner, self._transcript, self._prompts, self._limits, stops_gently)
        self._answer: Any = None
        self._settled = False  # this turn has its answer, from `finish` or as a reply
        self._finishing = asyncio.Lock()
        self._steps = 0  # of this turn, and of those that it continues
        self._last_step = self._max_turns = briefing.max_turns or self._limits.max_turns
        self._continues = False
        self._refused: list[str] = []  # the same reply, each time in a row that it was sent back
        self._dropped_blocks = False

    @property
    def messages(self) -> list[Message]:
        return self._transcript.messages

    @property
    def answered(self) -> bool:
        return self._transcript.answered

    async def send(self, text: str | None = None, images: Sequence[Image] = ()) -> Any:
        """Work until the model has answered all that it has been told, `text` last, and return the answer."""
        if not self.messages:
            task, self._transcript.system = self.briefing.task, (self.briefing.system, not self.briefing.fenced)
            if self.briefing.opens_with_a_message:
                task, text = f"{text or self.briefing.request}\n\n{task.strip()}".strip(), None
            self._add(Message("user", parts=[*await self._opening(task), *(() if text else images)]))
        elif text and not self.answered:
            self._transcript.leave_unrun(self._prompts.notice("not_run"))
            self.say(self._prompts.notice("was_stopped"))
        if text:
            self._tell()
            self._add(Message("user", parts=[Text(text), *images]))
        if self._settled and not self.messages[-1].final:
            self._begin_turn()
        while not self.answered:
            if calls := self._transcript.unanswered():
                await self._act(calls)
            elif self.finished:  # by a thread or a task that outlived its cell
                self._add(Message("user", self._prompts.notice("finished_late"), final=True))
            else:
                await self._step()
        await self._runner.ready_unless_building()  # an agent whose runtime never came up has no ordinary answer
        return self._answer

    def say(self, text: str) -> None:
        self._add(Message("user", text))

    def prompt_again(self, text: str) -> None:
        """Start a turn that nobody asked for. All such turns in a row share one more `max_turns`."""
        self._continues = self.answered
        self.say(text)

    def report(self, step: str, text: str = "") -> None:
        self._events.publish(Activity(self._agent_id, step, text))

    @property
    def wants_json(self) -> bool:
        return self._misfit is not None

    async def finish(self, value: Any) -> None:
        """The first answer of a turn that fits is final. A later one is dropped, and only ends its cell."""
        async with self._finishing:
            if self._settled:
                return
            if self._misfit and (problem := await self._misfit(value)):
                raise HostError(f"the answer does not fit output_schema: {problem}", "invalid_result")
            self._settle(value)
            self.finished = True
            self._runner.hurry()

    async def go_on(self, same_runtime: bool, restarted: bool = False) -> None:
        """From a transcript that an earlier stretch of work has left."""
        transcript = self._transcript
        self._runner.count = transcript.cell_count
        if transcript.system and self.messages and transcript.system[1] != self.briefing.fenced:
            known = transcript.told_last or transcript.system[0]
            if news := [line for line in self.briefing.system.splitlines() if line not in known.splitlines()]:
                transcript.to_tell.append(self._prompts.notice("changed", lines=news))
            transcript.told_last = self.briefing.system
            self.briefing = self.briefing._replace(system=transcript.system[0])
        if not same_runtime and (loss := await self._recover("The host was restarted." * restarted)):
            transcript.to_tell.append(loss)
        if self.messages:
            told = [*transcript.to_tell, *(message.text for message in self.messages if message.role != "assistant")]
            transcript.to_tell += [
                one for one in await self._hooks.reminders() if not any(one in text for text in told)
            ]
            self._settled = self.messages[-1].final
            self.finished = self._settled and self.messages[-1].role == "tool"

    def count_earlier_steps(self) -> None:
        """Towards `max_turns`, though one step is always left."""
        self._steps = min(sum(message.role == "assistant" for message in self.messages), self._last_step - 1)

    async def replace_with(self, summary: str) -> None:
        """What the model has been told and has not yet answered stays word for word."""
        unread, request = self.unread(), self.briefing.request
        request = "" if any(message.text == request for message in unread) else request
        text = self._prompts.notice("summary", task=self.briefing.task.strip(), summary=summary, request=request)
        parts = await self._opening(text)
        self._transcript.messages, self._transcript.counted = [], (0, 0)
        for message in (Message("summary", parts=parts), *unread):
            self._add(message)

    def unread(self) -> list[Message]:
        return self._transcript.unread()

    async def reflect(self, template: str, **facts: Any) -> str:
        """A plain model call about this conversation, whose middle is cut until the model can take it."""
        self.report(template)
        transcript = "\n\n".join(f"[{message.role}]\n{message_text(message)}" for message in self.messages)
        while True:
            prompt = Prompt("", [Message("user", self._prompts.render(template, transcript=transcript, **facts))])
            try:
                reply = await self._complete(prompt, None)
            except HostError as error:
                if error.code != "context_overflow" or len(transcript) < _SHORTEST_TRANSCRIPT:
                    raise
                transcript = clip(transcript, len(transcript) // 2)
            else:
                if not reply.message.text.strip():
                    raise HostError(f"the model's reply to the {template} prompt was empty", "model_error")
                return reply.message.text.strip()

    def estimated_tokens(self) -> int:
        tokens, size = self._transcript.counted
        return tokens + (self._prompt().size() - size) // 4

    async def _opening(self, text: str) -> list[Text]:
        """The part that the children of a map have in common stands apart, to be stored and cached once."""
        shared = self.briefing.shared if text.startswith(self.briefing.shared) else ""
        rest = "\n\n".join([text[len(shared) :], *await self._hooks.reminders()])
        return [Text(part) for part in (shared, rest) if part]

    def _tell(self) -> None:
        while self._transcript.to_tell:
            self.say(self._transcript.to_tell.pop(0))

    def _begin_turn(self) -> None:
        most = self._max_turns
        self._steps = self._steps if self._continues else 0
        self._last_step = min(self._steps + most, 2 * most)
        self.finished = self._settled = self._continues = False

    def _settle(self, value: Any) -> None:
        self._answer, self._settled = value, True
        self._events.publish(Answered(self._agent_id, value))

    async def _step(self) -> None:
        if self._steps >= self._last_step:
            what = "gave no answer" if self._last_step == self._max_turns else "did not meet its goal"
            setting = "the option max_turns" if self.briefing.max_turns else "agents.max_turns"
            raise HostError(f"the agent {what} in {self._steps} model calls ({setting})", "max_turns")
        self._steps += 1
        self._tell()
        await self._hooks.before_step(self)
        if self._steps == self._last_step and len(self.messages) > 1:
            self.say(self._prompts.notice("last_turn"))
        # No call is paid for if the runtime is known to have failed, or may yet fail to hold the context.
        if self._runner.start() or self.briefing.may_not_fit:
            await self._runner.ready()
        try:
            message = await self._ask_model()
        except HostError as error:
            if not self.finished and (error.code != "context_overflow" or not await self._hooks.make_room(self)):
                raise
            return
        async with self._finishing:
            await self._take(message)

    async def _ask_model(self) -> Message:
        prompt, step, written = self._prompt(), f"step {self._steps}", ""
        size, (tokens, counted_size) = prompt.size(), self._transcript.counted

        def on_text(text: str) -> None:
            nonlocal written
            self._events.publish(Wrote(self._agent_id, text))
            self.report(step, written := (written + text)[-_SHOWN_CHARS:])

        self.report(step)
        reply = await self._complete(replace(prompt, most_input_tokens=tokens + max(0, size - counted_size)), on_text)
        if reply.input_tokens is not None:
            self._transcript.counted = reply.input_tokens + (reply.output_tokens or 0), size
        return reply.message

    async def _take(self, message: Message) -> None:
        refused, self._refused = self._refused, []
        if message.calls and not message.truncated:
            self._add(message)
            return
        situation = verdict.Situation(
            fenced=self.briefing.fenced,
            has_called=any(earlier.calls and not earlier.fenced for earlier in self.messages),
            seen_context=self.briefing.shows_all or self._transcript.sight.has_seen,
            children_at_work=self._hooks.would_cancel_children(),
            refused=refused[0] if refused else None,
            chats=self.briefing.opens_with_a_message,
        )
        match verdict.judge(message, situation):
            case verdict.Run(cells, more):
                calls = [
                    ToolCall(f"cell-{number}", TOOL_NAME, json.dumps({"code": code}))
                    for number, code in enumerate(cells, self._runner.count + 1)
                ]
                self._add(replace(message, parts=(*message.parts, *calls), fenced=True))
                self._dropped_blocks = more
            case verdict.Answer(text) if not self.finished:
                await self._take_as_answer(message, text, refused)
            case verdict.AskAgain(notice) if not self.finished:
                kept = Message("assistant", message.text) if message.truncated else message
                self._send_back(kept, self._prompts.notice(notice, fenced=self.briefing.fenced), refused)

    def _send_back(self, message: Message, notice: str, refused: list[str]) -> None:
        text = message.text.strip()
        self._refused = [*refused, text] if text in refused else [text]
        self._add(message)
        self.say(notice)
        if len(self._refused) > _MOST_REPEATS:
            said = f"its reply was: {one_line(text, 500)!r}" if text else "it gave no text"
            raise HostError(f"the model is stuck: {len(self._refused)} times in a row {said}. {notice}", "max_turns")

    async def _take_as_answer(self, message: Message, text: str, refused: list[str]) -> None:
        value, problem = await fitting(text, self._misfit) if self._misfit else (text, None)
        if problem:
            self._send_back(message, self._prompts.notice("misfit", problem=problem), refused)
        else:
            self._settle(value)
            self._add(replace(message, final=True))

    async def _act(self, calls: Sequence[ToolCall]) -> None:
        notice, limits = self._prompts.notice, self._limits
        fenced = self.messages[-1].fenced
        codes = [code_of(call) for call in calls]
        shown = failed = held = False
        for at, (call, code) in enumerate(zip(calls, codes, strict=True)):
            rest = [later for later in codes[at:] if later]
            held = held or (at > 0 and verdict.rests_on_a_guess(rest, fenced, shown, failed))
            cell = None
            if self.finished or held or code is None:
                text = notice("skipped" if self.finished else "held" if held else "bad_call")
            elif self.briefing.context_bytes is not None and verdict.replaces_the_data(code):
                text, failed = notice("retyped_context"), True
            else:
                self.report(f"cell {self._runner.count + 1}", code[:_SHOWN_CHARS])
                cell = await self.execution.run(code, call, fenced, self.briefing.here)
                output = screen(cell, limits.max_output_chars)
                shown, failed = shown or bool(output), failed or cell.status != "ok"
                timeout_s = cell.status == "timeout" and not self.finished and f"{limits.cell_timeout_s:g}"
                facts = {"fenced": fenced, "finished": self.finished, "chats": self.briefing.opens_with_a_message}
                text = notice("output", output=output, timeout_s=timeout_s, **facts)
            if self._dropped_blocks and call is calls[-1] and not self.finished:
                text += f"\n{notice('made_up')}"
            try:
                if cell and cell.lost_state and not self.finished:
                    text += f"\n{await self._recover('')}"
            finally:
                parts: list[Part] = [Text(text), *(pictures(cell) if cell else ())]
                self._add(
                    Message("tool", parts=parts, call_id=call.id, fenced=fenced, final=self.finished, ran=bool(cell))
                )
        self._dropped_blocks = False

    async def _recover(self, cause: str) -> str:
        return self.execution.loss_notice(await self._hooks.recover(), cause, self._hooks.children())

    def _prompt(self) -> Prompt:
        briefing = self.briefing
        first = self.messages[0].parts if self.messages else ()
        shared = int(first[:1] == (Text(briefing.shared),))
        settings = not briefing.fenced, briefing.thinking, briefing.temperature
        return Prompt(briefing.system, list(self.messages), *settings, cache="all", shared_parts=shared)
