"""What model calls are waiting for, in words."""

import logging
import time

from ..records.events import Events, Stalled

_LOG_AFTER_S, _LOG_EVERY_S = 2, 60

_log = logging.getLogger("hostbridge")


class Stalls:
    """A long wait is also logged, for those who see no view."""

    def __init__(self, events: Events) -> None:
        self._waits: dict[str, tuple[str, float, float]] = {}  # for what, since when, and until when
        self._logged = -float(_LOG_EVERY_S)
        events.listen(Stalled, self._note)

    def lines(self) -> list[str]:
        now = time.monotonic()
        left = {what: round(until - now) for what, _, until in self._waits.values()}
        return [f"Waiting {what}{f' ({seconds} s)' * (seconds > 0)}" for what, seconds in left.items()][:3]

    def _note(self, event: Stalled) -> None:
        now = time.monotonic()
        _, since, _ = self._waits.pop(event.source, ("", now, now))
        if event.waiting:
            self._waits[event.source] = event.waiting, since, now + event.seconds
            if event.seconds and now + event.seconds - since >= _LOG_AFTER_S and now - self._logged >= _LOG_EVERY_S:
                self._logged = now
                _log.warning("waiting %s", event.waiting)
