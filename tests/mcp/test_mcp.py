"""MCP against real servers built with the SDK."""

import os
import socket
import stat
import sys
from pathlib import Path

import httpx2
import pytest

import mcp_server
from support import failure, obedient, spawn, until, value

STDIO = {"command": sys.executable, "args": [mcp_server.__file__, "stdio"], "env": {"SERVICE_TOKEN": "${MY_SECRET}"}}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("MY_SECRET", "stdio-secret-0123456789")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
async def url(monkeypatch):
    port = free_port()
    monkeypatch.setenv("CALLBACK_PORT", str(free_port()))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process = await spawn(mcp_server.__file__, "http", port)
    await until(listening)
    yield f"http://127.0.0.1:{port}/mcp"
    process.kill()
    await process.wait()


@pytest.mark.slow
async def test_a_stdio_servers_tools_are_typed_stubs_behind_the_broker(open_session, guest, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-host-only-0123456789")
    session = await open_session(mcp={"demo": STDIO}, sandbox={"grants": ["mcp.demo.add_up"]})
    assert await value(session, "await host.mcp.demo.add_up(a=2)") == 3
    assert (await session.execute("host.mcp.demo.add_up")).text == "host.mcp.demo.add_up(a: int, b: int = 1) -> int"
    assert await value(session, "await host.mcp.call_tool(server='demo', tool='add-up', arguments={'a': 5})") == 6
    first, *_ = (await value(session, "await host.mcp.list_tools(server='demo')"))["tools"]
    assert (first["name"], first["effect"], first["description"]) == ("add-up", "external_read", "Add two numbers.")
    for arguments in ("a='2'", "a=1, c=1"):
        assert (await failure(session, f"await host.mcp.demo.add_up({arguments})"))[0] == "invalid_arguments"
    assert "not today" in (await failure(session, "await host.mcp.demo.refuse()"))[2]
    assert await value(session, "await host.mcp.demo.credentials()") == {"token": "[redacted]", "key": ""}
    assert (await failure(session, "await host.mcp.begin_login(server='demo')"))[0] == "not_available"
    response = await session.sandbox.run("print(await host.mcp.demo.add_up(a=1)); await host.mcp.demo.refuse()")
    assert (response.stdout, response.error.code) == ("2\n", "denied")
    await value(session, "await host.mcp.demo.grow()")
    await until(lambda: "mcp.demo.grown" in session._host.table.plan.handlers)


@pytest.mark.slow
async def test_a_server_that_dies_is_ambiguous_and_comes_back(open_session):
    session = await open_session(mcp={"demo": STDIO})
    assert (await failure(session, "await host.mcp.demo.crash()"))[:2] == ("handler_error", "ambiguous")
    assert await value(session, "await host.mcp.demo.add_up(a=2)") == 3


@pytest.mark.slow
async def test_a_broken_server_is_reported_and_breaks_nothing_else(open_session):
    session = await open_session(mcp={"broken": {"command": "/no/such/program"}, "demo": STDIO})
    assert await value(session, "await host.mcp.demo.add_up(a=2)") == 3
    assert "broken failed" in (await value(session, "await host.mcp.config(server='broken')"))["problem"]


@pytest.mark.slow
async def test_an_agent_needs_a_grant_for_each_tool_and_approval_still_applies(open_session):
    task = """
outcomes = [[tool['name'] for tool in (await host.mcp.list_tools(server='demo'))['tools']]]
for tool in ('add-up', 'refuse'):
    try:
        await host.mcp.call_tool(server='demo', tool=tool, arguments={'a': 1})
    except HostError as error:
        outcomes.append(error.code)
finish(outcomes)
"""
    mcp, agents = {"demo": {**STDIO, "approval": True}}, {"grants": ["mcp.demo.add_up"]}
    session = await open_session(model=obedient(), mcp=mcp, agents=agents, kernel=False)
    assert await session.ask(task) == [["add-up"], "approval_rejected", "denied"]


@pytest.mark.slow
async def test_no_header_or_address_crosses_the_bridge(open_session, url):
    headers = {"Authorization": f"Bearer {mcp_server.STATIC_TOKEN}"}
    session = await open_session(mcp={"web": {"url": url, "headers": headers}})
    assert (await value(session, "await host.mcp.web.credentials()"))["token"] == "[redacted]"
    config = await value(session, "await host.mcp.refresh(server='web'); await host.mcp.config(server='web')")
    assert (config["transport"], config["connected"]) == ("http", True)
    assert "127.0.0.1" not in str(config)
    assert mcp_server.STATIC_TOKEN not in str(config)


@pytest.mark.slow
async def test_oauth_logs_in_refreshes_and_is_remembered(open_session, url):
    mcp = {"web": {"type": "http", "url": url}}
    session = await open_session(mcp=mcp)
    assert "begin_login" in (await failure(session, "await host.mcp.list_tools(server='web')"))[2]
    login = await value(session, "await host.mcp.begin_login(server='web')")
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        assert "go back to hostbridge" in (await browser.get(login["url"])).text
    await until(lambda: "mcp.web.add_up" in session._host.table.plan.handlers)
    assert (await value(session, "await host.mcp.web.credentials()"))["token"] == "[redacted]"
    assert await value(session, "await host.mcp.web.expire_tokens()") == 1
    assert await value(session, "await host.mcp.web.add_up(a=1)") == 2
    assert await value(session, "await host.mcp.refresh(server='web'); await host.mcp.web.expire_tokens()") == 3
    assert await value(await open_session(mcp=mcp), "await host.mcp.web.add_up(a=1)") == 2
    (stored,) = Path(os.environ["HOSTBRIDGE_HOME"], "logins").iterdir()
    assert stat.S_IMODE(stored.stat().st_mode) == 0o600


@pytest.mark.slow
async def test_oauth_with_a_registered_client_and_a_wrong_token(open_session, url, monkeypatch):
    monkeypatch.setenv("APP_SECRET", mcp_server.CLIENT_SECRET)
    oauth = {"clientId": "fixed", "clientSecret": "${APP_SECRET}", "callbackPort": int(os.environ["CALLBACK_PORT"])}
    wrong = {"url": url, "headers": {"Authorization": "Bearer wrong-0123456789"}}
    session = await open_session(mcp={"web": {"url": url, "oauth": oauth}, "wrong": wrong})
    assert "refused its credentials (HTTP 401)" in (await failure(session, "await host.mcp.wrong.add_up(a=1)"))[2]
    login = await value(session, "await host.mcp.begin_login(server='web')")
    assert "client_id=fixed" in login["url"]
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        await browser.get(login["url"])
    await until(lambda: "mcp.web.add_up" in session._host.table.plan.handlers)
    assert await value(session, "await host.mcp.web.expire_tokens(); await host.mcp.web.add_up(a=1)") == 2
