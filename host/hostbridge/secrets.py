"""Keeps the host's keys out of error text, which providers and libraries sometimes echo them into."""

import os
from collections.abc import Iterable

from hostbridge_protocol.environment import is_key

_SHORTEST = 8  # a placeholder such as "none" would blot out ordinary words


def redact(text: str, also: Iterable[str] = (), keys: bool = True) -> str:
    for secret in (*also, *(os.environ[name] for name in os.environ if keys and is_key(name))):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[redacted]")
    return text
