"""The process in which JSON Schemas are compiled and applied. One that spins or overflows only ends it."""

import contextlib
import datetime
import resource
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jsonschema_rs

from hostbridge_protocol import packets, values

from . import system
from .forkserver import ChildMain, read_packet

_BASE_SECONDS = 1.0
_BYTES_PER_SECOND = 4 << 20
_MEMORY_BYTES = 4 << 30
_MOST_PROBLEMS = 5


def preload(args: list[str], report: Callable[[str], None]) -> tuple[dict[str, Any], ChildMain]:
    return {}, _serve


def _serve(channel: socket.socket, setup: dict[str, Any]) -> None:
    # macOS refuses a limit below the address space in use, which is vast there. The limit on time still holds.
    with contextlib.suppress(ValueError, OSError):
        system.lower_limit(resource.RLIMIT_DATA, _MEMORY_BYTES)
    system.lower_limit(resource.RLIMIT_CORE, 0)
    while True:
        text = packets.decode(read_packet(channel)).text
        # CPU time, so that a busy machine refuses nothing. The signal's default action ends the process.
        signal.setitimer(signal.ITIMER_PROF, _BASE_SECONDS + len(text) / _BYTES_PER_SECOND)
        problems = _problems(values.loads(text))
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.sendall(packets.encode(packets.REPLY, 0, *values.pack({"problems": problems})))


def _refuse_to_fetch(uri: str) -> NoReturn:
    raise ValueError("a schema may refer only to its own parts")


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


# The standard's own forms need a time zone, which a model would have to make up.
_TIME_FORMATS = {
    "date-time": partial(_parses, datetime.datetime.fromisoformat),
    "time": partial(_parses, datetime.time.fromisoformat),
}


def _problems(job: dict[str, Any]) -> list[str]:
    try:
        formats: dict[str, Any] = {"validate_formats": True, "formats": _TIME_FORMATS} if job.get("formats") else {}
        validator = jsonschema_rs.validator_for(job["schema"], retriever=_refuse_to_fetch, **formats)
        if "value" not in job or validator.is_valid(job["value"]):
            return []
        errors = zip(validator.iter_errors(job["value"]), range(_MOST_PROBLEMS), strict=False)
        return [_explain(error) for error, _ in errors]
    except Exception as error:
        return [_explain(error)]


def _explain(error: Exception) -> str:
    message = getattr(error, "message", str(error))
    place = "".join(f"[{key!r}]" for key in getattr(error, "instance_path", ()))
    return f"{place and f'at {place}: '}{message if len(message) < 400 else f'{message[:150]} … {message[-150:]}'}"
