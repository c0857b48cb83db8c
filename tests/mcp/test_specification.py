"""What the specification allows a server to do, and entries as other tools write them."""

import contextlib
import json
import subprocess
import sys

import pytest

import mcp_by_hand
from frontends import stock_frontend
from hostbridge import ConfigError, Session
from hostbridge.config import mcp
from hostbridge.mcp.entry import filled
from skill_folders import write
from support import failure, obedient, value

STDIO = {"command": sys.executable, "args": [mcp_by_hand.__file__]}


@pytest.fixture(scope="module")
def web():
    with contextlib.closing(mcp_by_hand.Web()) as web:
        yield web


@pytest.fixture(scope="module")
async def served(web):
    servers = {
        "stdio": STDIO,
        "http": {"type": "streamable-http", "url": f"{web.url}/mcp"},
        "sse": {"type": "sse", "url": f"{web.url}/sse"},
        "untyped": {"url": f"{web.url}/sse"},
        "astray": {"url": f"{web.url}/nothing"},
        "dying": {"command": sys.executable, "args": ["-c", "raise SystemExit('set ACME_REGION first')"]},
    }
    async with Session(model=obedient(), mcp=servers, agents={"grants": ["mcp.stdio.open"]}) as session:
        yield session


@pytest.mark.parametrize("server", ["stdio", "http", "sse", "untyped"])
async def test_two_tools_with_like_names_stay_apart_on_every_transport(served, server):
    assert await value(served, f"await host.mcp.{server}.get_user()") == {"tool": "get_user"}
    assert await value(served, f"await host.mcp.call_tool('{server}', 'get-user')") == {"tool": "get-user"}
    assert (await failure(served, f"await host.mcp.call_tool('{server}', 'get.user')"))[0] == "not_available"


async def test_a_schema_means_what_json_schema_says(served):
    assert await value(served, "await host.mcp.http.combined(2, a=1)") == {"tool": "combined", "a": 1, "b": 2}
    assert await value(served, "await host.mcp.http.open(more=1)") == {"tool": "open", "more": 1}
    assert (await failure(served, "await host.mcp.http.combined(b='2')"))[0] == "invalid_arguments"


@pytest.mark.parametrize("status", [404, 400])
async def test_an_expired_session_is_renewed_and_no_call_runs_twice(served, web, status):
    web.session, web.status_of_expiry, before = web.session + 1, status, web.mcp.calls
    calls = "import asyncio\nawait asyncio.gather(*(host.mcp.http.open(a=a) for a in range(5)))"
    assert [reply["a"] for reply in await value(served, calls)] == list(range(5))
    assert web.mcp.calls - before == 5


async def test_a_server_that_has_gone_between_two_calls_costs_no_call(served, web):
    for stream in web.streams:
        stream.put(None)
    await value(served, "import asyncio\nwhile (await host.mcp.config('sse'))['connected']: await asyncio.sleep(0.01)")
    assert await value(served, "await host.mcp.sse.open()") == {"tool": "open"}


@pytest.mark.slow
async def test_servers_follow_an_edited_configuration(tmp_path, monkeypatch):
    def configure(*names, more=""):
        entry = f"command = {STDIO['command']!r}\nargs = {STDIO['args']!r}\n"
        write(tmp_path, {"own.toml": more + "".join(f"[mcp.{name}]\n{entry}" for name in names)})

    configure()
    monkeypatch.setenv("HOSTBRIDGE_CONFIG", str(tmp_path / "own.toml"))
    async with stock_frontend() as frontend:
        await frontend.run("await host.skills.list()")
        configure("kept", "dropped")
        assert "'grow'" in await frontend.run("await host.mcp.dropped.open(); await host.mcp.kept.grow()")
        configure("new", more="handlers = ['missing.py']\n")
        assert "missing.py" in await frontend.run("try: await host.mcp.new.open()\nexcept HostError as e: print(e)")
        configure("kept")
        assert "'grown'" in await frontend.run("await host.mcp.kept.grown()")
        gone = "try: await host.mcp.dropped.open()\nexcept HostError as error: print(error.code)"
        assert await frontend.run(gone) == "not_available\n"


@pytest.mark.parametrize("server", ["stdio", "http"])
async def test_a_changed_list_of_tools_is_followed(served, server):
    assert await value(served, f"await host.mcp.{server}.grow(); await host.mcp.{server}.grown()") == {"tool": "grown"}
    assert (await failure(served, f"await host.mcp.{server}.grow()"))[0] == "not_available"


async def test_an_image_and_an_errors_details_arrive(served):
    cell = await served.execute("await host.mcp.stdio.chart()")
    assert cell.outputs[0]["data"]["image/png"] == mcp_by_hand.PNG
    assert cell.text == "{'points': 3}"
    whole = await value(served, "await host.mcp.call_tool('stdio', 'chart', whole=True)")
    assert whole["content"][0]["data"] == mcp_by_hand.PNG
    assert (await failure(served, "await host.mcp.stdio.refuse()"))[2] == 'the tool refuse failed: {"reason": "quota"}'


@pytest.mark.slow
async def test_an_agent_is_told_the_instructions_of_the_servers_that_it_may_use(open_session):
    model, servers = obedient(), {"granted": STDIO, "other": STDIO}
    session = await open_session(model=model, mcp=servers, agents={"grants": ["mcp.granted.open"]}, kernel=False)
    await session.ask("finish(1)")
    assert model.prompts[0].system.count("Amounts are in cents.") == 1
    assert "mcp.other" not in model.prompts[0].system


async def test_a_server_that_fails_says_why_and_its_output_is_for_the_person(served):
    assert "HTTP 404" in (await failure(served, "await host.mcp.astray.anything()"))[2]
    assert "set ACME_REGION first" in (await failure(served, "await host.mcp.dying.anything()"))[2]
    problem = await served.ask("finish((await host.mcp.config('dying'))['problem'])")
    assert problem == "the MCP server dying failed: its process has ended"


@pytest.mark.slow
async def test_an_editors_file_works_unchanged_and_a_reload_follows_it(open_session, tmp_path, monkeypatch):
    given = {"DATA_DIR": str(tmp_path / "data"), "API_TOKEN": "token-0123456789", "OPAQUE": "a1b2c3d4e5f6a7b8c9"}
    for name, text in given.items():
        monkeypatch.setenv(name, text)
    entry = {
        "type": "stdio",
        "command": sys.executable,
        "args": [mcp_by_hand.__file__, "${DATA_DIR}", "${workspaceFolder}/x", "${UNSET:-5}", "${MY_PORT}"],
        "env": {"MY_DIR": "${env:DATA_DIR}", "MY_A": "${input:api-token}", "MY_B": "${OPAQUE}", "MY_PORT": 80},
        "envFile": "${workspaceFolder}/.env",
        "autoApprove": [],
    }
    others = {
        "off": {"command": "/no/such", "disabled": True},
        "unset": {"command": "${NOT_SET}"},
        "withheld": {**STDIO, "sandboxEnabled": True},
    }
    text = f'{{\r\n// a comment\r\n"servers": {json.dumps({"My Server": entry, **others})},\r\n}}'
    files = {".vscode/mcp.json": text.encode("utf-8-sig"), ".env": "MY_REGION=north", "own.toml": "mcp_config = '.vscode/mcp.json'"}  # fmt: skip
    write(tmp_path, files)
    session = await open_session(config=tmp_path / "own.toml")
    assert await value(session, "await host.mcp.My_Server.settings()") == {
        "args": [given["DATA_DIR"], f"{tmp_path}/x", "5", "${MY_PORT}"],
        "cwd": str(tmp_path),
        "MY_DIR": given["DATA_DIR"],
        "MY_A": "[redacted]",
        "MY_B": "[redacted]",
        "MY_PORT": "80",
        "MY_REGION": "north",
    }
    withheld, unset = (await value(session, "await host_request('host.status')"))["problems"]
    assert "sandboxEnabled is not supported" in withheld
    assert "NOT_SET, which is not set" in unset
    await value(session, "await host.mcp.My_Server.grow()")
    write(tmp_path, {".vscode/mcp.json": json.dumps({"servers": {"My Server": entry, "new": STDIO}})})
    await value(session, "%reload_skills")
    assert await value(session, "await host.mcp.My_Server.grown(); await host.mcp.new.open()") == {"tool": "open"}


@pytest.mark.parametrize(
    "source",
    [
        '{"mcpServers": {"a": {"url": "http://localhost/mcp"}}}',
        '"mcpServers": {"a": {"serverUrl": "http://localhost/mcp"}},',
        '"a": {"httpUrl": "http://localhost/mcp"} /* pasted */',
        {"mcp": {"servers": {"a": {"url": "http://localhost/mcp"}}}},
    ],
)
def test_pasted_json_is_read_in_each_of_its_shapes(source):
    assert mcp.read(source) == ({"a": mcp.McpServerConfig(url="http://localhost/mcp")}, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("claude.json", '{"mcpServers": {"a": {"command": "run", "args": ["-y"], "env": {"KEY": "${GIVEN}"}}}}'),
        ("cursor.json", '{"mcpServers": {"a": {"command": "run -y", "timeout": "300000", "env": {"KEY": "${env:GIVEN}"}}}}'),
        ("gemini.json", '{"ui": {}, "mcpServers": {"a": {"command": "run ", "args": ["-y"], "env": {"KEY": "$GIVEN"}}}}'),
        ("opencode.json", '{"mcp": {"a": {"type": "local", "command": ["run", "-y"], "enabled": true, "timeout": 5000, "environment": {"KEY": "{env:GIVEN}"}}}}'),
        ("codex.toml", 'model = "x"\n[mcp_servers.a]\ncommand = "run"\nargs = ["-y"]\nenv_vars = ["KEY"]\nstartup_timeout_sec = 9'),
    ],
)  # fmt: skip
def test_each_tools_way_to_say_the_same_gives_the_same_server(tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("GIVEN", "value")
    monkeypatch.setenv("KEY", "value")
    write(tmp_path, {name: text})
    servers, problems = mcp.read(tmp_path / name)
    assert problems == []
    entry, _ = filled(servers["a"])
    assert (entry.command, entry.args, entry.env["KEY"], entry.timeout_s) == ("run", ["-y"], "value", 300)


def test_only_the_servers_that_the_other_tool_would_start_here_are_taken(tmp_path, monkeypatch):
    def servers(*names):
        return {"mcpServers": {name: {"command": "run"} for name in names}}

    monkeypatch.chdir(tmp_path)
    here = servers("local") | {"disabledMcpServers": ["off"]}
    claude = servers("user", "off") | {"projects": {str(tmp_path.parent): here, "/elsewhere": servers("other")}}
    gemini = servers("on", "off", "unlisted") | {"mcp": {"allowed": ["on", "off"], "excluded": ["off"]}}
    found, problems = mcp.read([claude, gemini])
    assert (list(found), problems) == (["user", "local", "on"], [])


def test_a_token_named_by_its_variable_is_a_header_and_a_credential(monkeypatch):
    monkeypatch.setenv("GIVEN", "only-letters-in-it")
    entry, secrets = filled(mcp.McpServerConfig(url="http://localhost/mcp", bearer_token_env_var="GIVEN"))
    assert entry.headers == {"Authorization": "Bearer only-letters-in-it"}
    assert "only-letters-in-it" in secrets


def test_a_server_inherits_the_proxy_and_no_key(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:password-0123@localhost:3128")
    monkeypatch.setenv("GITHUB_TOKEN", "token-0123456789")
    entry, secrets = filled(mcp.McpServerConfig(command="npx"))
    assert entry.env["https_proxy"].endswith("localhost:3128")
    assert "password-0123" in secrets
    assert "GITHUB_TOKEN" not in entry.env


@pytest.mark.parametrize(
    ("entry", "command"),
    [
        ({"args": ["-m", "mcp.server"]}, sys.executable),
        ({"command": "python3 -u -m mcp"}, sys.executable),
        ({"args": ["-m", "installed_elsewhere"]}, "python"),
        ({"args": ["server.py", "-m", "mcp"]}, "python"),
        ({"args": ["-m", "mcp"], "env": {"PATH": "/opt/bin"}}, "python"),
    ],
)
def test_a_bare_python_is_this_one_for_a_module_that_is_installed_here(entry, command):
    assert filled(mcp.McpServerConfig(**{"command": "python", **entry}))[0].command == command


@pytest.mark.slow
async def test_tools_that_an_entry_withholds_cannot_be_called(open_session):
    entry = {**STDIO, "includeTools": ["open", "get-user", "chart"], "disabledTools": ["chart"]}
    session = await open_session(mcp={"mcpServers": {"few": entry}})
    listed = await value(session, "await host.mcp.list_tools('few')")
    assert [tool["name"] for tool in listed["tools"]] == ["open", "get-user"]
    assert (await failure(session, "await host.mcp.call_tool('few', 'chart')"))[0] == "not_available"


def test_json_pasted_into_the_configuration_is_told_where_it_goes(tmp_path):
    write(tmp_path, {"own.toml": '{\n  "mcpServers": {"a": {"command": "run"}}\n}'})
    with pytest.raises(ConfigError, match="between the quotes of mcp_config"):
        Session(config=tmp_path / "own.toml")


@pytest.mark.slow
async def test_public_servers_work_with_the_entries_that_they_publish(open_session, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path, {"notes.txt": ""})
    servers = {
        "time": {"command": "mcp-server-time", "args": ["--local-timezone=UTC"]},
        "git": {"command": sys.executable, "args": ["-m", "mcp_server_git", "--repository", str(tmp_path)]},
    }
    session = await open_session(mcp_config=json.dumps({"mcpServers": servers}))
    times = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert "T21:00:00+09:00" in str(await value(session, f"await host.mcp.call_tool('time', 'convert_time', {times})"))
    status = f"await host.mcp.call_tool('git', 'git_status', dict(repo_path={str(tmp_path)!r}))"
    assert "notes.txt" in str(await value(session, status))
