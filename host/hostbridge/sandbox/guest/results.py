"""The last expression of a Run whose work is its files. Whatever that value is, it does not fail the Run."""

import sys

from hostbridge_protocol import answers, packets, values
from hostbridge_protocol.text import clip

_MOST_CHARS = 20_000


def send_or_print(value: object, most_bytes: int) -> values.Packed:
    try:
        packed = values.pack({"result": value}, answers.plain_value)
        if len(packets.encode(packets.RETURNED, 0, *packed)) <= most_bytes:
            return packed
        why = "it is larger than sandbox.max_result_mb"
    except values.UnsendableError as error:
        why = str(error)
    try:
        text = repr(value)
    except Exception:
        text = object.__repr__(value)
    print(clip(text, _MOST_CHARS), flush=True)
    print(f"The last expression was printed, and the result is None: {why}", file=sys.stderr, flush=True)
    return values.pack({"result": None})
