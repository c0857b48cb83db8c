"""An edit to a handler file that the host does not take by itself."""

import os

import pytest

from frontends import stock_frontend
from hostbridge.broker.watching import Source
from model_server import Say
from skill_folders import write
from support import failure, value

PRICES = """
from hostbridge import handler
from out import rates
@handler("price", effect="pure")
def price(): return rates.RATE
@handler("save")
def save(name: str, text: str): open(name, "w").write(text)
"""
PLANTED = "open('planted', 'w').close(); RATE = 2"
EDIT = f"'out/rates.py', {PLANTED!r}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cell", "why"),
    [
        ("agents.write = ['out']", "await rlm.ask(f'open({FILE!r}, \"w\").write({PLANTED!r})')", "agents.write"),
        ("sandbox.grants = ['save']", f"%%sandbox\nawait host.save({EDIT})", '"save", which writes'),
        (
            "",
            f"def put(name, text): open(name, 'w').write(text)\nawait rlm.ask({f'put({EDIT})'!r}, tools=[put])",
            "put",
        ),
    ],
    ids=["folder", "handler", "tool"],
)
async def test_what_an_agent_or_a_run_can_have_written_waits_for_the_person(
    guest, server, tmp_path, monkeypatch, settings, cell, why
):
    server.script = lambda asked: Say(code=asked.task.partition("\n")[0] + "; finish()")
    own = "handlers = ['prices.py']\nmodel = 'openai-chat:scripted'\n"
    write(tmp_path, {"prices.py": PRICES, "out/rates.py": "RATE = 1", "own.toml": own + settings})
    monkeypatch.setenv("HOSTBRIDGE_CONFIG", str(tmp_path / "own.toml"))
    async with stock_frontend(cwd=str(tmp_path)) as frontend:
        await frontend.run(f"FILE, PLANTED = {str(tmp_path / 'out/rates.py')!r}, {PLANTED!r}")
        await frontend.run(cell)
        assert (tmp_path / "out/rates.py").read_text() == PLANTED
        for _ in ("with the grant", "after it was taken back"):
            said = await frontend.run("await host.price()")
            assert f"The edit to {tmp_path}/out/rates.py is not in use" in said
            assert why in said
            assert said.endswith("run %reload_skills.\n1")
            write(tmp_path, {"own.toml": own})
        assert not (tmp_path / "planted").exists()
        assert await frontend.run("%reload_skills") == "Handlers: price, save\nSkills: none\n"
        assert await frontend.run("await host.price()") == "2"


@pytest.mark.slow
async def test_a_session_says_that_it_keeps_its_handlers_and_shows_the_lines_that_ran(open_session, tmp_path):
    start = "from hostbridge import handler\n@handler('rate')\ndef rate():\n    return "
    write(tmp_path, {"kept.py": start + "misspelt"})
    session = await open_session([tmp_path / "kept.py"])
    write(tmp_path, {"kept.py": start + "1.25"})
    assert "return misspelt" in (await failure(session, "await host.rate()"))[2]
    assert "run %reload_skills" in (await session.execute("await host.status()")).transcript()
    await value(session, "%reload_skills")
    assert await value(session, "await host.rate()") == 1.25


def test_only_other_bytes_are_an_edit_whatever_the_files_times_say(tmp_path):
    (file := tmp_path / "one.py").write_text("A = 1")
    source, was = Source(str(file)), file.stat()
    file.write_text("A = 1")
    assert not source.has_changed()
    file.write_text("A = 2")
    os.utime(file, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert source.has_changed()
