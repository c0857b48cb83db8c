"""The wire as docs/wire.md gives it, spoken with stock jupyter_client and none of our own code."""

import asyncio
import contextlib
import queue
import sys

import pytest
import zmq.asyncio
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.session import Session as JupyterSession

import tools
from hostbridge.broker import backlog
from hostbridge.broker.approval import Approvals
from hostbridge.broker.broker import Broker
from hostbridge.broker.handler import collect
from hostbridge.broker.table import Table
from hostbridge.kernels.bridge import Bridge
from support import until


class MinimalHost:
    def __init__(self, client):
        self.client = client

    def send(self, kind, content, buffers=None, channel="control"):
        socket = getattr(self.client, f"{channel}_channel").socket
        self.client.session.send(socket, kind, content, buffers=buffers)

    async def attach(self, version=1):
        self.send("host_attach", {"version": version})
        return (await self.next("host_attach_reply"))["content"]

    async def next(self, kind):
        while (message := await self.client.get_control_msg(timeout=30))["msg_type"] != kind:
            pass
        return message

    def reply(self, request, data, **options):
        self.send("comm_msg", {"comm_id": request["content"]["comm_id"], "data": data}, **options)

    async def outcome(self, timeout=30):
        while (message := await self.client.get_shell_msg(timeout=timeout))["msg_type"] != "execute_reply":
            pass  # a kernel that starts slowly is asked for its info more than once
        content = message["content"]
        return content.get("evalue", content["status"])


@contextlib.asynccontextmanager
async def bare_kernel():
    manager = AsyncKernelManager()
    argv = [sys.executable, "-m", "hostbridge_kernel", "--no-host", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=argv, language="python")
    await manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        await client.wait_for_ready(60)
        yield MinimalHost(client)
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
async def host(isolated):
    async with bare_kernel() as host:
        assert (await host.attach(version=99))["status"] == "error"
        assert await host.attach() == {"status": "ok", "version": 1}
        yield host


@pytest.mark.slow
async def test_a_minimal_host_serves_a_request_with_bytes(host):
    code = "assert await host_request('flip', {'data': b'ab'}) == {'data': b'ba'}"
    host.client.execute(code)
    request = await host.next("comm_open")
    data = request["content"]["data"]
    assert request["content"]["target_name"] == "host.request"
    assert (data["type"], data["buffer_paths"], data["cell"]["source"]) == ("flip", [["payload", "data"]], code)
    host.reply(request, {"status": "event", "note": "working"})
    reply = {"status": "ok", "result": {"data": None}, "buffer_paths": [["result", "data"]]}
    host.reply(request, reply, buffers=[bytes(request["buffers"][0])[::-1]])
    assert await host.outcome() == "ok"


@pytest.mark.slow
async def test_a_blocking_cell_deadlocks_when_answered_on_shell_and_completes_on_control(host):
    host.client.execute("assert host_request_sync('x') == 1")
    request = await host.next("comm_open")
    host.reply(request, {"status": "ok", "result": 1}, channel="shell")
    with pytest.raises(queue.Empty):
        await host.outcome(timeout=1.5)
    host.reply(request, {"status": "ok", "result": 1})
    assert await host.outcome() == "ok"


@pytest.mark.slow
async def test_a_lost_reply_is_a_timeout_and_closes_the_comm(host):
    host.client.execute("await host_request('x', timeout=0.1)", stop_on_error=False)
    request = await host.next("comm_open")
    assert (await host.next("comm_close"))["content"]["comm_id"] == request["content"]["comm_id"]
    assert "no reply" in await host.outcome()


async def test_an_unknown_status_is_a_protocol_error(host):
    host.client.execute(
        "try: await host_request('x')\nexcept HostError as e: assert e.code == 'protocol_error'\nelse: 1/0"
    )
    host.reply(await host.next("comm_open"), {"status": "maybe"})
    assert await host.outcome() == "ok"


async def test_the_kernel_ignores_an_unsigned_reply(host):
    host.client.execute("assert await host_request('x') == 'signed'")
    request = await host.next("comm_open")
    forged = {"comm_id": request["content"]["comm_id"], "data": {"status": "ok", "result": "forged"}}
    JupyterSession(key=b"wrong").send(host.client.control_channel.socket, "comm_msg", forged)
    host.reply(request, {"status": "ok", "result": "signed"})
    assert await host.outcome() == "ok"


@pytest.mark.slow
async def test_with_no_host_a_request_is_host_gone():
    async with bare_kernel() as host:
        host.client.execute("try: host_request_sync('x')\nexcept HostError as e: raise ValueError(e.code, e.effects)")
        assert await host.outcome() == "('host_gone', 'not_started')"


@pytest.fixture
async def rogue(short_tmp):
    """The real host's end of the bridge, and a socket of the test's in the kernel's place."""
    socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
    socket.rcvhwm = 1  # so that what the test does not read stays in the host
    socket.bind(f"ipc://{short_tmp}/k-1")
    info = {
        "transport": "ipc",
        "ip": f"{short_tmp}/k",
        "control_port": 1,
        "key": "k",
        "signature_scheme": "hmac-sha256",
    }
    table = collect([tools])
    ended = []
    bridge = Bridge(info, Broker(Table(table), Approvals()), {}, ended.append)
    identity, *_ = await socket.recv_multipart()
    signer = JupyterSession(key=b"k")

    class Rogue:
        ended_for = ended

        async def send(self, frames):
            await socket.send_multipart([identity, *frames])

        def frames(self, content, kind="comm_open", key=b"k"):
            content = {"target_name": "host.request", **content} if isinstance(content, dict) else content
            session = JupyterSession(key=key)
            return session.serialize({**session.msg(kind), "content": content})

        async def reply(self):
            _, frames = signer.feed_identities(await asyncio.wait_for(socket.recv_multipart(), 30))
            return signer.deserialize(frames)["content"]

    yield Rogue()
    bridge.close()
    socket.close(0)


async def test_the_host_runs_a_comm_once_and_never_an_unsigned_one(rogue):
    def request(comm_id):
        return {"comm_id": comm_id, "data": {"type": "slow.write", "payload": {"seconds": 0, "tag": comm_id}}}

    await rogue.send(rogue.frames(request("unsigned"), key=b"wrong"))
    await rogue.send(once := rogue.frames(request("once")))
    assert (await rogue.reply())["data"] == {"status": "ok", "result": "once"}
    await rogue.send(once)
    await rogue.send(rogue.frames(request("next")))
    assert (await rogue.reply())["comm_id"] == "next"
    assert tools.seen == ["started once", "finished once", "started next", "finished next"]


async def test_comm_close_cancels_the_handler(rogue):
    await rogue.send(rogue.frames({"comm_id": "a", "data": {"type": "slow.read", "payload": {"seconds": 60}}}))
    await until(lambda: tools.seen)
    await rogue.send(rogue.frames({"comm_id": "a"}, "comm_close"))
    await until(lambda: "cancelled " in tools.seen)


async def test_malformed_messages_never_take_the_host_down(rogue):
    for frames in ([b""], [b"<IDS|MSG>"], [b"<IDS|MSG>", *[b"\xff"] * 5]):
        await rogue.send(frames)
    for content in (b"[", b"[]", b"[" * 100_000, b'{"comm_id": 5}', b'{"comm_id": "x", "data": NaN}', b"9" * 5000):
        await rogue.send(rogue.frames(content))
    answered = [
        {},
        {"type": 5},
        {"type": "echo", "payload": []},
        {"type": "echo", "cell": 1},
        {"type": "echo", "timeout": -1},
        {"type": "echo", "buffer_paths": [["nowhere", 1]]},
        {"type": "x" * 1000},
    ]
    for number, data in enumerate(answered):
        await rogue.send(rogue.frames({"comm_id": str(number), "data": data}))
        assert (await rogue.reply())["data"]["code"] == "protocol_error"
    infinite = b'{"comm_id":"i","target_name":"host.request","data":{"type":"echo","payload":{"value":1e999}}}'
    await rogue.send(rogue.frames(infinite))
    assert (await rogue.reply())["data"]["code"] == "invalid_arguments"
    await rogue.send(rogue.frames({"comm_id": '"\\', "data": {"type": "math.add", "payload": {"a": 1}}}))
    assert await rogue.reply() == {"comm_id": '"\\', "data": {"status": "ok", "result": 1}}


@pytest.mark.parametrize(
    "request_",
    [
        {"type": "pages", "payload": {"count": 40}},
        {"type": "echo", "payload": {"value": "x" * (1 << 20)}},
    ],
    ids=["events", "waiting requests"],
)
async def test_a_kernel_that_never_reads_is_ended_at_the_bound(rogue, monkeypatch, request_):
    monkeypatch.setattr(backlog, "PAUSE_BYTES", 4 << 20)
    monkeypatch.setattr(backlog, "MAX_BYTES", 16 << 20)
    for number in range(40):
        await rogue.send(rogue.frames({"comm_id": str(number), "data": request_}))
    (reason,) = await until(lambda: rogue.ended_for)
    assert "more than 16 MiB of replies unread" in reason


async def test_one_reply_that_is_larger_than_the_bound_ends_nothing(rogue, monkeypatch):
    monkeypatch.setattr(backlog, "PAUSE_BYTES", 2 << 20)
    monkeypatch.setattr(backlog, "MAX_BYTES", 4 << 20)
    for text in ("a", "b", "x" * (8 << 20), "c"):
        await rogue.send(rogue.frames({"comm_id": text[0], "data": {"type": "echo", "payload": {"value": text}}}))
    assert [(await rogue.reply())["comm_id"] for _ in range(4)] == ["a", "b", "x", "c"]
    assert rogue.ended_for == []
