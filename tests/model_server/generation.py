"""From what the script says to what the model gets to write before a limit stops it."""

import json
from dataclasses import dataclass

from .script import TOKEN_BYTES, Say, encoded, tokens

_PIECE_CHARS = 12


@dataclass
class Written:
    say: Say
    serial: int
    thinking: str
    commentary: str
    text: str
    arguments: list[str]  # of each call; the last may be cut short
    ending: str  # stop, calls, length, window, filter or refusal

    @property
    def tokens(self):
        return 1 + sum(map(tokens, [self.thinking, self.commentary, self.text, self.say.refusal, *self.arguments]))

    @property
    def id(self):
        """Ends in `r` if the reply had reasoning, so that a later request shows by itself what it has left out."""
        return f"{self.serial:08}{'r' * bool(self.thinking)}"

    def calls(self, prefix):
        return [(self.say.call_id or f"{prefix}_{n}_{self.id}", text) for n, text in enumerate(self.arguments)]


def write(say, serial, max_tokens, window_left):
    codes = [say.code] if isinstance(say.code, str) else say.code or []
    whole = [say.thinking, say.commentary, say.text, *(json.dumps({"code": code}) for code in codes)]
    limit = min((limit for limit in (max_tokens, window_left) if limit is not None), default=None)
    parts = whole if limit is None else list(_within(whole, limit - 1))
    if say.refusal or say.filtered:
        ending = "refusal" if say.refusal else "filter"
    elif parts != whole or say.length:
        ending = "length" if say.length or limit == max_tokens else "window"
    else:
        ending = "calls" if codes else "stop"
    return Written(say, serial, *parts[:3], list(filter(None, parts[3:])), ending)


def pieces(text):
    return [text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS)]


def _within(texts, room):
    for text in texts:
        yield text if tokens(text) <= room else encoded(text)[: max(0, room) * TOKEN_BYTES].decode(errors="ignore")
        room -= tokens(text)
