"""What the docs list is what the code has."""

import inspect
import pkgutil
import re
from typing import get_args

import pytest

import hostbridge
from hostbridge_protocol.errors import ErrorCode
from support import ROOT

IN_THE_API = re.findall(r"\.\. auto\w+:: ([\w.]+)", (ROOT / "docs/api.md").read_text())


async def test_the_documented_error_codes_are_the_real_ones(sandbox):
    table = (ROOT / "docs/cells.md").read_text().partition("| `.code` | Cause |")[2].partition("\n\n")[0]
    documented = [code for row in table.splitlines()[2:] for code in re.findall(r"`(\w+)`", row.split("|")[1])]
    of_a_guests_own = (await sandbox.run("1 / 0")).error.code
    assert sorted(documented) == sorted([*get_args(ErrorCode), of_a_guests_own])


def test_every_public_name_is_in_the_api_reference():
    assert {f"hostbridge.{name}" for name in hostbridge.__all__} - set(IN_THE_API) == set()


@pytest.mark.parametrize("name", IN_THE_API)
def test_all_that_the_api_reference_shows_has_a_docstring(name):
    shown = pkgutil.resolve_name(name)
    members = {key: getattr(shown, key) for key in vars(shown) if not key.startswith("_")}
    routines = {key: one for key, one in members.items() if inspect.isroutine(one) or isinstance(one, property)}
    # A dataclass or a named tuple with no docstring is given its signature as one.
    assert shown.__doc__ and not shown.__doc__.startswith(f"{shown.__name__}(")
    assert [key for key, one in routines.items() if not one.__doc__] == []
