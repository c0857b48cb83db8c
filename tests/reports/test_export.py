"""Exported notebooks: where they lie, what they hold, and that they run."""

import contextlib
import json
import pickle
import shutil
import sqlite3
import stat

import nbclient
import nbformat
import pandas as pd
import pytest

from hostbridge import ModelError, Session
from hostbridge.reports import export
from hostbridge.reports.record import Record
from hostbridge.store import locks
from hostbridge.store.database import Database
from hostbridge.store.history import History
from hostbridge.testing import Code, ScriptedModel
from support import chatty, cli, obedient, value

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("guest")]


def exported(session, folder, **how):
    with contextlib.closing(Database()) as database:
        return export.write(Record(History(database), session.id, **{"own_cells": False} | how), folder)


def everything_in(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).decode(errors="replace")


async def answers_of(path, kernel="hostbridge"):
    """What `finish` shows when a frontend runs all of it. An unexpected error fails."""
    nbformat.validate(notebook := nbformat.read(path, 4))
    await nbclient.NotebookClient(notebook, kernel_name=kernel, resources={"metadata": {"path": path.parent}}).async_execute()  # fmt: skip
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [output.data["text/plain"] for output in outputs if output.output_type == "display_data"]


async def test_a_conversations_notebook_gives_its_answers_again(open_session, tmp_path):
    (outside := tmp_path / "outside").touch()
    session = await open_session(model=chatty(), kernel=False)
    agent = await session.agent(context=pd.DataFrame({"n": [1, 2]}, index=pd.to_datetime(["2026-01-02", "2026-03-04"])))
    await agent.send("total = int(context.n.sum()) + more; 1 / 0", variables={"more": 10})
    await agent.send(f"context = 'mine'; open('own.txt', 'w').write('kept'); open({str(outside)!r}, 'w').write('!')")
    await agent.send("context = 'mine'; open('own.txt', 'w').write('kept')")
    first = await agent.send(
        "import asyncio; asyncio.run(asyncio.sleep(0))\nfinish([total + more, context.index[1].month]); total = 0",
        variables={"more": 100},
    )
    second = await agent.send("try: finish(open('own.txt').read() + str(total))\nexcept: finish('again')")
    assert [first, second] == [[113, 3], "kept13"]
    await agent.close()
    (path,) = exported(session, tmp_path / "out").notebooks
    moved = (tmp_path / "out").rename(tmp_path / "moved") / path.name
    assert await answers_of(moved) == [repr(first), repr(second)]
    assert outside.read_text() == ""
    assert sorted(file.name for file in moved.parent.iterdir()) == ["data", "record.json", path.name]


async def test_notebooks_lie_like_the_tree_and_a_childs_runs_in_a_stock_kernel(open_session, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "a.txt").write_text("alpha")
    session = await open_session(model=obedient(), kernel=False, agents={"runtime": "sandbox"})
    task = "for name in ('v 1/case-3/1', '../../up', '/'): await rlm.ask('finish(context[\"a.txt\"])', context=context, name=name)\nfinish()"
    await session.ask(task, context=notes)
    paths = exported(session, out := tmp_path / "deep/out").notebooks
    places = ["/".join(part.rsplit("-", 1)[0] if len(part) > 12 else part for part in path.relative_to(out).parts) for path in paths]  # fmt: skip
    assert places == ["root", "root/v_1/case-3/1", "root/__/__/up", "root/"]
    assert {stat.S_IMODE(one.stat().st_mode) for one in (out, *out.rglob("*"))} == {0o600, 0o700}
    assert await answers_of(paths[1], "python3") == ["'alpha'"]


async def test_plain_calls_and_the_system_prompt_are_there_and_the_persons_cells_on_request(tmp_path):
    model = ScriptedModel(lambda prompt: Code("finish(await rlm.llm('``` <b>Asked', temperature=0.25))") if prompt.with_tool else "Replied")  # fmt: skip
    async with Session(model=model, agents={"runtime": "sandbox"}) as session:
        await value(session, "private = 1; _ = await rlm.ask('Go.'), await rlm.llm('Mine', system='Be brief')")
    own, child = exported(session, tmp_path / "a").notebooks
    text = "\n".join(cell.source for cell in nbformat.read(child, 4).cells)
    for part in (model.prompts[0].system, "````text\n``` <b>Asked\n````", "Replied", '"temperature": 0.25'):
        assert part in text
    assert "Be brief" in own.read_text()
    await cli("sessions", "export", session.id, "--html", "-o", tmp_path / "a/page.html")
    assert "private = 1" not in everything_in(tmp_path / "a")
    out = (await cli("sessions", "export", session.id, "--cells", "-o", tmp_path / "b"))[1]
    assert "private = 1" in nbformat.read(out.split()[0], 4).cells[0].source


async def test_a_secret_is_in_no_file_of_an_export(open_session, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", secret := "hidden-0123456789")
    session = await open_session(model=obedient(), kernel=False, agents={"runtime": "sandbox"})
    await session.ask("url = 'db://me:hidden-9@db'; finish({context[0]: url})", context=[secret, {1}], name=secret)
    (warning,) = exported(session, tmp_path / "a").warnings
    assert "asterisks" in warning
    assert "hidden-" not in everything_in(tmp_path / "a") + str(list((tmp_path / "a").rglob("*")))
    assert "may not do what it did" in everything_in(tmp_path / "a")
    exported(session, tmp_path / "b", redacted=False)
    assert json.loads((tmp_path / "b/record.json").read_text())["agents"][1]["answer"] == {secret: "db://me:hidden-9@db"}  # fmt: skip


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


async def test_a_pickled_context_of_the_first_version_is_never_read(open_session, tmp_path):
    session = await open_session(model=obedient(), kernel=False, agents={"runtime": "sandbox"})
    await session.ask("finish()", context="text")
    (text,) = (locks.session_folder(session.id) / "contexts").iterdir()
    (pickled := text.with_name(text.name.replace("text", "dataframe"))).write_bytes(pickle.dumps(Touches(tmp_path / "ran")))  # fmt: skip
    with contextlib.closing(sqlite3.connect(Database().path, isolation_level=None)) as store:
        store.execute("UPDATE agents SET task = json_set(task, '$.context.handle', ?) WHERE task NOTNULL", [pickled.name])  # fmt: skip
    (path,), (warning,) = exported(session, tmp_path / "out")
    assert "pickle" in warning
    (tmp_path / "out/data").mkdir()
    (tmp_path / "out/data" / pickled.name).write_bytes(pickled.read_bytes())
    code, _, err = await cli("run", path)
    assert code == 1
    assert "not safe to read" in err
    assert not (tmp_path / "ran").exists()


ASKING = """
import shout, datetime, pydantic
class Count(pydantic.BaseModel):
    n: int
found = [shout.run((await host.skills.read('shout', 'word.txt')) + open('_skills/shout/word.txt').read())]
found += await rlm.llm(['sample', 'sample']) + [await rlm.llm('sample', system='Other.')]
found += [(await rlm.llm('count', output_schema=Count)).n, (await rlm.llm('refuse', return_exceptions=True)).code]
found += await rlm.map('finish(context)', ['text', {'a': [1]}, {datetime.date(2026, 1, 2)}], runtime='sandbox')
found += [await (await rlm.run('finish(b"run")', runtime='sandbox')).result()]
try:
    await rlm.ask('1 / 0', runtime='sandbox')
except HostError as error:
    finish(repr([*found, error.code]))
"""


async def test_a_notebook_runs_with_no_model_on_the_recorded_answers_and_the_skills_that_its_agent_had(
    open_session, tmp_path
):
    (skill := tmp_path / "shout").mkdir()
    (skill / "SKILL.md").write_text("---\nname: shout\ndescription: Shouts.\n---\nCall it.")
    (skill / "shout.py").write_text("def run(text): return text.upper()")
    (skill / "word.txt").write_text("hey")

    def script(prompt):
        text = prompt.messages[0].text
        if text == "refuse" or (prompt.with_tool and len(prompt.messages) > 1):
            raise ModelError("no", "refused")
        if text == "count":
            return '```json\n{"n": 3}\n```' if prompt.messages[1:] else "three"
        return Code(text.partition("\n\n")[0]) if prompt.with_tool else f"reply {len(model.prompts)}"

    session = await open_session(model=(model := ScriptedModel(script)), kernel=False)
    answer = await session.ask(ASKING.strip(), skills=[skill])
    assert answer.startswith("['HEYHEY', 'reply ")
    shutil.rmtree(skill)
    path = exported(session, tmp_path / "out").notebooks[0]
    code, out, err = await cli("run", path)
    assert (code, out) == (0, f"{answer!r}\n"), err
    path.write_text(path.read_text().replace("system='Other.'", "system='Edited.'"))
    code, out, err = await cli("run", path)
    assert code == 1
    assert "asked anew: 1 of 1" in out
    assert "no model is set" in out
