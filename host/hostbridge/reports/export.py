"""A recorded session as a folder: notebooks that lie like the tree, the data that they load, and the whole record."""

import mmap
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from hostbridge_protocol import contexts

from ..records.rows import AgentRow
from ..skills.catalog import Skills
from ..skills.folder import listing
from ..store import locks
from ..util import secrets
from ..util.files import PRIVATE
from .notebooks import Notebook
from .record import Record

_DATA = "data"
_MOST_SEGMENTS, _SEGMENT_CHARS = 4, 40


class Export(NamedTuple):
    notebooks: list[Path]
    warnings: list[str]


def write(record: Record, folder: Path) -> Export:
    """It replaces no file that may hold someone's edits."""
    places = dict(_places(record.agents))
    paths = {agent_id: folder / f"{place}.ipynb" for agent_id, place in places.items()}
    for path in (*paths.values(), folder / "record.json"):
        if path.exists():
            raise FileExistsError(f"{path} exists, and may hold your edits; choose another folder with --output")
    done, data, handles = Export([], []), folder / _DATA, set()
    skills, skill_folders = Skills(locks.session_folder(record.session_id), os.curdir), set()
    for agent in record.agents:
        notebook = Notebook(record, agent, "../" * places[agent.id].count("/") + _DATA, skills)
        if text := notebook.text():
            with _create(paths[agent.id]) as file:
                file.write(text.encode())
            done.notebooks.append(paths[agent.id])
            if notebook.replies:
                with _create(data / notebook.replies_name) as file:
                    file.write(notebook.replies)
            handles |= notebook.handles
            skill_folders |= {skill.folder for skill in notebook.skills}
    for handle in sorted(handles):
        done.warnings.extend(_copy_value(record, handle, data))
    for skill in sorted(skill_folders):
        for name in listing(skill) or ():
            done.warnings.extend(_copy(record, skill / name, data / "skills" / skill.name / name))
    with _create(folder / "record.json") as file:
        file.writelines(piece.encode() for piece in record.pieces())
    return done


def _places(agents: list[AgentRow]) -> Iterator[tuple[str, str]]:
    """An agent's children lie in a folder of its own name, and the person's at the top. A slash in a name makes one."""
    inside: dict[str | None, str] = {None: ""}
    redact = secrets.redactor()
    for agent in agents:
        segments = list(filter(None, redact(agent.name).split("/", _MOST_SEGMENTS - 1))) or [""]
        name = "/".join(re.sub(r"[^\w-]|^-", "_", segment)[:_SEGMENT_CHARS] for segment in segments)
        place = f"{inside.get(agent.parent_id, '')}{name}-{agent.id.removeprefix('agent-')}"
        inside[agent.id] = f"{place}/" if agent.spec else ""
        yield agent.id, place


def _copy_value(record: Record, handle: str, folder: Path) -> Iterator[str]:
    """Yields what its reader must know. A pickle, which only version 0.1 wrote, stays behind."""
    if handle.startswith("dataframe-") or not contexts.HANDLE.fullmatch(handle):
        yield f"{handle} is a pickle from version 0.1, which no notebook reads; it is left out"
        return
    own = locks.session_folder(record.session_id)
    # A conversation that was taken over from another session has left its earlier values there.
    source = own / "contexts" / handle
    if not source.exists() and not (source := next(own.parent.glob(f"*/contexts/{handle}"), source)).exists():
        yield f"the store no longer has {handle}, so a notebook that loads it will not run"
        return
    yield from _copy(record, source, folder / handle)


def _copy(record: Record, source: Path, target: Path) -> Iterator[str]:
    with source.open("rb") as original, _create(target) as copy:
        shutil.copyfileobj(original, copy)
        copy.flush()
        if record.is_redacted and copy.tell() and _mask(copy):
            yield f"{target} held a secret of your environment; it has asterisks in its place"


def _mask(file: IO[bytes]) -> bool:
    """Each with as many bytes, so that any format still reads. A mere likeness stays: it may be what the task was."""
    found = False
    with mmap.mmap(file.fileno(), 0) as data:
        for secret in map(os.fsencode, secrets.known()):
            at = -1
            while (at := data.find(secret, at + 1)) >= 0:
                data[at : at + len(secret)], found = b"*" * len(secret), True
    return found


def _create(path: Path) -> IO[bytes]:
    """A private file, in private folders."""
    if not path.parent.is_dir():
        for folder in reversed(path.parents):
            folder.mkdir(0o700, exist_ok=True)
    path.unlink(missing_ok=True)  # data of an earlier export, whose notebooks have been removed
    return open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, PRIVATE), "r+b")
