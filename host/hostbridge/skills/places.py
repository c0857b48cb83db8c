"""The paths in a skill's instructions. Its author wrote them for the place where another tool installs it."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_OWN_FOLDER = re.compile(r"\$\{CLAUDE_SKILL_DIR\}|\$CLAUDE_SKILL_DIR\b|\{baseDir\}")
_START = r"(?<![\w/.:$~{}-])"  # so never in a URL
_STEP = r"(?:\$\{[^{}\s]{1,80}\}|[\w.$~-]{1,80})"
# Such as ~/.claude/skills/NAME/x, ${CLAUDE_PLUGIN_ROOT}/skills/NAME/x, or ../NAME/x for a skill beside this one.
_IN_A_SKILL = re.compile(
    rf"{_START}(?:/?(?:{_STEP}/){{,8}}skills|(?:(?:{_OWN_FOLDER.pattern})/)?\.\.)/(?P<name>[\w-]+)(?P<rest>/[\w./-]*)?"
)
_WANTS_A_FOLDER = re.compile(r"""(?:\bcd |=)["']?$""")
_ABOVE = re.compile(rf"{_START}(?:\.\./)+[\w./-]*\w")


class Place(NamedTuple):
    folder: str  # as the reader of the instructions finds it
    files: list[str]


def placed(text: str, own: str, places: Mapping[str, Place]) -> str:
    """A path that leads to no file of a skill stays: it may be an example, or a place to install one."""

    def moved(match: re.Match[str]) -> str:
        if (place := places.get(match["name"])) is None:
            return match[0]
        if rest := (match["rest"] or "").strip("/").rstrip("./"):
            is_there = any(file == rest or file.startswith(f"{rest}/") for file in place.files)
        else:
            is_there = bool(_WANTS_A_FOLDER.search(text, max(0, match.start() - 4), match.start()))
        return place.folder + (match["rest"] or "") if is_there else match[0]

    return _OWN_FOLDER.sub(lambda _: own, _IN_A_SKILL.sub(moved, text))


def outside(text: str, folder: Path, manifest: str) -> Iterator[str]:
    """The files that it names and that lie in no skill, so that no agent gets them."""
    beside = (f"../{match['name']}{match['rest']}".rstrip(".") for match in _IN_A_SKILL.finditer(text) if match["rest"])
    for path in dict.fromkeys([*_ABOVE.findall(text), *beside]):
        is_in_a_skill = path.count("../") == 1 and any(folder.parent.glob(f"{path.split('/')[1]}/{manifest}"))
        if not is_in_a_skill and os.path.isfile(folder / path):
            yield path
