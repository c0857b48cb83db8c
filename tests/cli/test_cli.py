"""The `hostbridge` command, and where its configuration comes from."""

import asyncio
import json
import signal
import sys

import nbformat
import pexpect
import pytest
from nbformat import v4

from hostbridge import ConfigError
from hostbridge.config import sources
from hostbridge.processes import confinement
from model_server import Say
from support import TOOLS, cli, descendants, spawn, until

pytestmark = pytest.mark.usefixtures("guest")
WITH_TOOLS = ["--set", f"handlers=[{TOOLS!r}]"]


@pytest.mark.parametrize(
    ("request_", "status", "exit_code"),
    [
        ('{"code": "b\'a\'"}', "ok", 0),
        ('{"code": "1 / 0"}', "error", 0),
        ('{"code": "while True: pass"}', "timeout", 1),
        ('{"code": "import os; os.abort()"}', "failed", 1),
        ('{"code": "1", "code": "2"}', "rejected", 2),
        ('{"code": "1", "requirements": ["shell"]}', "unsupported", 3),
    ],
)
@pytest.mark.slow
async def test_sandbox_prints_one_response_and_exits_by_its_status(request_, status, exit_code):
    code, out, _ = await cli("sandbox", "--set", "sandbox.timeout_s=0.5", stdin=request_.encode())
    response = json.loads(out)
    assert (code, response["status"]) == (exit_code, status)
    assert response["result"] == ({"$base64": "YQ=="} if status == "ok" else None)


@pytest.mark.slow
async def test_sandbox_answers_in_json_even_for_a_missing_file_or_a_bad_configuration(tmp_path):
    for arguments, cause in (([tmp_path / "none"], "cannot read"), (["--set", "sandbox.timeout=1"], "no such setting")):
        code, out, _ = await cli("sandbox", *arguments)
        assert (code, cause in json.loads(out)["error"]["message"]) == (2, True)


@pytest.mark.parametrize("grant", ["math.add", "*"])
@pytest.mark.slow
async def test_sandbox_runs_a_python_file_in_a_workspace_and_capsule_gets_the_files(tmp_path, grant):
    (tmp_path / "source").mkdir()
    (tmp_path / "job.PY").write_bytes("open('é', 'w').write(str(await host.math.add(a=7)))\r\n".encode("utf-8-sig"))
    options = [*WITH_TOOLS, "--set", f"sandbox.grants=[{grant!r}]", "--workspace", tmp_path / "source"]
    capsule = json.loads((await cli("sandbox", tmp_path / "job.PY", *options))[1])["workspace"]["capsule"]
    assert (await cli("capsule", capsule, "--extract", tmp_path / "out"))[1] == "added    é\n"
    assert (tmp_path / "out" / "é").read_text() == "7"


@pytest.mark.slow
async def test_ctrl_c_is_a_cancelled_response(tmp_path):
    (tmp_path / "job.py").write_text("import time; time.sleep(600)")
    process = await spawn("-m", "hostbridge", "sandbox", tmp_path / "job.py")
    await until(lambda: len(descendants(process.pid)) > 1)
    process.send_signal(signal.SIGINT)
    out, _ = await process.communicate()
    assert (process.returncode, json.loads(out)["status"]) == (1, "cancelled")


@pytest.mark.slow
async def test_run_stops_at_the_first_error_and_saves_what_ran(tmp_path):
    document = v4.new_notebook(cells=[v4.new_code_cell(code) for code in ("print('é')", "1 / 0", "print('never')")])
    (tmp_path / "in.ipynb").write_bytes(nbformat.writes(document).replace("\n", "\r\n").encode("utf-8-sig"))
    code, out, _ = await cli("run", tmp_path / "in.ipynb", "-o", tmp_path / "in.ipynb")
    assert (code, "é" in out, "never" in out) == (1, True, False)
    assert [len(cell.outputs) for cell in nbformat.read(tmp_path / "in.ipynb", 4).cells] == [1, 1, 0]
    for junk in ("[]", "{}", "not json"):
        (tmp_path / "junk.ipynb").write_text(junk)
        assert "is not a notebook" in (await cli("run", tmp_path / "junk.ipynb"))[2]


@pytest.mark.slow
async def test_on_a_terminal_ask_shows_a_tree_and_asks_for_approval(server):
    server.script, server.delay_s = [Say(code="finish(await host.mail.send(to='ada') + '\\x1b[2J')")], 0.5
    arguments = [
        "-m",
        "hostbridge",
        "ask",
        "Go.",
        "--model",
        "openai-chat:scripted",
        "--grant",
        "mail.send",
        *WITH_TOOLS,
    ]

    def converse():
        with pexpect.spawn(sys.executable, arguments, timeout=60, encoding="utf-8") as terminal:
            terminal.expect("Agents: 1 running")
            terminal.expect(r"asks to call mail.send\s+to = 'ada'\s+Approve")
            terminal.sendline("y")
            terminal.expect(pexpect.EOF)
            return terminal.before

    shown = await asyncio.to_thread(converse)
    assert ("1 completed" in shown, shown.rstrip().endswith("sent"), "\x1b[2J" in shown) == (True, True, False)


@pytest.mark.slow
async def test_doctor_passes_here_and_names_each_fix(tmp_path):
    code, out, _ = await cli("doctor")
    assert (code, out.count("ok  ") >= 4, "HOSTBRIDGE_MODEL" in out) == (0, True, True), out
    (tmp_path / "file").touch()
    broken = {"HOSTBRIDGE_CACHE": f"{tmp_path}/file/cache", "HOSTBRIDGE_MODEL": "anthropic:x"}
    code, out, _ = await cli("doctor", "--set", "sandbox.grants=['typo']", env=broken)
    assert (code, [fix for fix in ("set HOSTBRIDGE_CACHE", "ANTHROPIC_API_KEY", '"typo"') if fix not in out]) == (1, [])


@pytest.mark.slow
async def test_doctor_runs_a_cell_in_the_agents_runtime_and_checks_a_schema():
    _, out, _ = await cli("doctor")
    assert f"the {'sandbox' if confinement.why_not() else 'kernel'} runtime starts, and runs a cell" in out
    assert "ok   schemas" in out


@pytest.mark.skipif(confinement.why_not() is not None, reason="needs confined kernels")
@pytest.mark.slow
async def test_doctor_fails_if_no_agent_can_start():
    code, out, _ = await cli("doctor", "--set", "agents.memory_mb=1")
    assert code == 1
    assert "FAIL agents" in out


async def test_install_points_another_jupyter_at_this_python(tmp_path):
    await cli("install", "--prefix", tmp_path)
    folder = tmp_path / "share/jupyter/kernels/hostbridge"
    assert json.loads((folder / "kernel.json").read_text())["argv"][0] == sys.executable
    assert (folder / "logo-svg.svg").exists()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("HOSTBRIDGE_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user/hostbridge").mkdir(parents=True)
    (tmp_path / "user/hostbridge/hostbridge.toml").write_text('model = "user:model"')
    return tmp_path


async def test_a_folders_configuration_counts_only_while_its_content_is_trusted(project):
    (project / "hostbridge.toml").write_text('model = "local:model"')
    assert sources.load().config.model == "user:model"
    assert "hostbridge trust" in sources.load().hint
    assert (await cli("trust"))[0] == 0
    assert sources.load().config.model == "local:model"
    (project / "hostbridge.toml").write_text('model = "changed:model"')
    assert sources.load().config.model == "user:model"


def test_variables_override_the_file_and_keywords_override_both(project, monkeypatch):
    (project / "sub").mkdir()
    text = 'model = "a:b"\nhandlers = ["t.py", "pkg.mod"]\n[agents]\nmax_depth = 5\nmax_live = 5\nmax_turns = 5\n'
    (project / "sub/c.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv("HOSTBRIDGE_AGENTS__MAX_LIVE", "6")
    monkeypatch.setenv("HOSTBRIDGE_AGENTS__MAX_TURNS", "6")
    config = sources.load(project / "sub/c.toml", [{"agents": {"max_turns": 7}}]).config
    assert (config.agents.max_depth, config.agents.max_live, config.agents.max_turns) == (5, 6, 7)
    assert config.handlers == [str(project / "sub/t.py"), "pkg.mod"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('model = "a"'.encode("utf-16"), "not UTF-8"),
        (b"model = a", "line 1"),
        (b"[Agents]", "Agents: no such setting"),
        (b"[budget]\nusd = nan", "budget.usd"),
        (b"[mcp.a]\nheaders = {Authorization = 'top-secret'}", "either `command` or `url`"),
    ],
)
def test_a_bad_configuration_names_its_cause_and_shows_no_value(project, content, cause):
    (project / "c.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as caught:
        sources.load(project / "c.toml")
    assert "top-secret" not in str(caught.value)
