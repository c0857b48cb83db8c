"""A streaming reply, as displays get it."""

import json

import pytest

from hostbridge.models import drafts
from hostbridge.models.drafts import Arguments, Drafter, Thought

CODE = 'for word in ["é", "a\\\\b"]:\n\tprint(word)'


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_call_reads_as_its_code_wherever_the_stream_splits_it(size):
    call, drafter = json.dumps({"code": CODE}), Drafter()
    pieces = [Thought("Hm."), "Counting.", *(Arguments(call[at : at + size]) for at in range(0, len(call), size))]
    text = ""
    for piece in pieces:
        text += drafter.feed(piece)
        assert CODE.startswith(drafts.read(text).code)
        assert "Hm" not in drafts.read(text).prose
    assert drafts.read(text) == ("Counting.\n", CODE)
    assert drafts.last_line(text) == "\tprint(word)"
