"""`rlm_heartbeat.*`: prompts that come back to an agent on a schedule."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Literal

from cronsim import CronSim, CronSimError
from pydantic import Field

from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent, Fields
from ..agents.conversation import Conversation
from ..agents.family import Family
from ..agents.prompting import Prompts
from ..broker.context import Context
from ..broker.handler import handler

Delivery = Literal["steer", "follow_up"]
Instruction = Annotated[str, Field(min_length=1, max_length=10_000)]
Short = Annotated[str, Field(max_length=200)]

_INTERVAL = re.compile(r"(?:every\s+)?(\d{1,6}(?:\.\d+)?)\s*(s|m|h|d)(?:(?:ec|econd|in|inute|our|ay)s?)?")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_MOST = 100


class Heartbeat(Fields):
    id: str
    instruction: str
    interval: str
    label: str | None
    delivery_mode: Delivery
    status: Literal["active", "paused", "deleted"] = "active"
    next_run_at: float
    run_count: int = 0


class HeartbeatState(Fields):
    heartbeats: list[Heartbeat] = Field(default_factory=list)
    created: int = 0


class One(Fields):
    heartbeat: Heartbeat


class Many(Fields):
    heartbeats: list[Heartbeat]


class Heartbeats(Family):
    def __init__(self, agents: Mapping[str, Agent], prompts: Prompts) -> None:
        super().__init__(agents)
        self._prompts = prompts

    @handler("rlm_heartbeat.list", effect="pure")
    async def list_all(self, ctx: Context, include_inactive: bool | None = None) -> Many:
        """The caller's active heartbeats, and the paused ones too if asked."""
        heartbeats = self.caller(ctx).load(HeartbeatState).heartbeats
        return Many(heartbeats=[beat for beat in heartbeats if include_inactive or beat.status == "active"])

    @handler("rlm_heartbeat.create")
    async def create(
        self,
        instruction: Instruction,
        ctx: Context,
        interval: Short | None = None,
        label: Short | None = None,
        delivery_mode: Delivery | None = None,
    ) -> One:
        """Be prompted every `interval` ("5m", or cron): between steps (`steer`) or after the turn (`follow_up`)."""
        agent = self.driven(ctx, "rlm_heartbeat.create")
        state = agent.load(HeartbeatState)
        if len(state.heartbeats) >= _MOST:
            raise HostError(f"an agent may have {_MOST} heartbeats; delete one first", "too_large")
        state.created += 1
        beat = Heartbeat(
            id=f"heartbeat-{state.created}",
            instruction=instruction,
            interval=interval or "5m",
            label=label,
            delivery_mode=delivery_mode or "steer",
            next_run_at=_next_run(interval or "5m"),
        )
        state.heartbeats.append(beat)
        agent.save(state)
        return One(heartbeat=beat)

    @handler("rlm_heartbeat.update")
    async def update(
        self,
        id: str,
        ctx: Context,
        instruction: Instruction | None = None,
        interval: Short | None = None,
        label: Short | None = None,
        delivery_mode: Delivery | None = None,
        status: Literal["pause", "resume"] | None = None,
    ) -> One:
        """Change a heartbeat, or pause or resume it."""
        state, beat = self._find(ctx, id)
        changes = {
            "instruction": instruction,
            "interval": interval,
            "label": label,
            "delivery_mode": delivery_mode,
        }
        vars(beat).update((key, value) for key, value in changes.items() if value is not None)
        if interval is not None or status == "resume":
            beat.next_run_at = _next_run(beat.interval)
        if status:
            beat.status = "paused" if status == "pause" else "active"
        self.caller(ctx).save(state)
        return One(heartbeat=beat)

    @handler("rlm_heartbeat.delete")
    async def delete(self, id: str, ctx: Context) -> One:
        """Remove a heartbeat."""
        state, beat = self._find(ctx, id)
        state.heartbeats.remove(beat)
        beat.status = "deleted"
        self.caller(ctx).save(state)
        return One(heartbeat=beat)

    async def before_step(self, agent: Agent, conversation: Conversation) -> None:
        self._deliver(agent, conversation, ("steer",))

    async def after_turn(self, agent: Agent, conversation: Conversation) -> None:
        if not conversation.finished:
            self._deliver(agent, conversation, ("steer", "follow_up"))

    def seconds_until_news(self, agent: Agent) -> float | None:
        heartbeats = agent.load(HeartbeatState).heartbeats
        return min((beat.next_run_at - time.time() for beat in heartbeats if beat.status == "active"), default=None)

    def _deliver(self, agent: Agent, conversation: Conversation, modes: tuple[Delivery, ...]) -> None:
        """However many beats were missed, one is delivered."""
        state = agent.load(HeartbeatState)
        for beat in state.heartbeats:
            if beat.status == "active" and beat.delivery_mode in modes and beat.next_run_at <= time.time():
                beat.next_run_at, beat.run_count = _next_run(beat.interval), beat.run_count + 1
                conversation.say(self._prompts.notice("heartbeat", label=beat.label, instruction=beat.instruction))
                agent.save(state)

    def _find(self, ctx: Context, beat_id: str) -> tuple[HeartbeatState, Heartbeat]:
        state = self.caller(ctx).load(HeartbeatState)
        for beat in state.heartbeats:
            if beat.id == beat_id:
                return state, beat
        raise HostError(f"there is no heartbeat {beat_id!r}; rlm_heartbeat.list shows them", "not_found")


def _next_run(interval: str) -> float:
    if match := _INTERVAL.fullmatch(interval.strip().lower()):
        if (seconds := float(match[1]) * _SECONDS[match[2]]) < 1:
            raise HostError("the shortest interval is 1s", "invalid_arguments")
        return time.time() + seconds
    try:
        return next(CronSim(interval, datetime.now())).timestamp()
    except (CronSimError, StopIteration) as error:
        hint = 'write an interval such as "30s", "5m" or "2h", or a cron expression such as "0 9 * * 1-5"'
        raise HostError(f"cannot schedule {interval!r} ({error}); {hint}", "invalid_arguments") from None
