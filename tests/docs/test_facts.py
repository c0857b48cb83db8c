"""What the docs list is what the code has."""

import re
from typing import get_args

from hostbridge_protocol.errors import ErrorCode
from support import ROOT


async def test_the_documented_error_codes_are_the_real_ones(sandbox):
    table = (ROOT / "docs/cells.md").read_text().partition("| `.code` | Cause |")[2].partition("\n\n")[0]
    documented = [code for row in table.splitlines()[2:] for code in re.findall(r"`(\w+)`", row.split("|")[1])]
    of_a_guests_own = (await sandbox.run("1 / 0")).error.code
    assert sorted(documented) == sorted([*get_args(ErrorCode), of_a_guests_own])
