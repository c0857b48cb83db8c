"""Properties of the encodings and state machines. Seeded, so that a run is repeatable."""

import asyncio
import contextlib
import dataclasses
import fnmatch
import io
import itertools
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jupyter_client.session import Session as JupyterSession

import tools
from hostbridge import Capsule, HostError, handler
from hostbridge.broker.approval import Approvals
from hostbridge.broker.broker import Broker
from hostbridge.broker.caller import Caller
from hostbridge.broker.handler import collect
from hostbridge.broker.plan import Plan
from hostbridge.broker.table import Table
from hostbridge.cluster import archives as parcels
from hostbridge.config import BudgetConfig, SandboxConfig, WorkspaceConfig
from hostbridge.models.ledger import Ledger
from hostbridge.records.events import CallSettled, Events
from hostbridge.records.usage import Usage
from hostbridge.sandbox.run import admission
from hostbridge.sandbox.run.report import read_report
from hostbridge.sandbox.workspace.capsule import CapsuleError
from hostbridge_protocol import contexts, envelopes, framing, packets, values
from hostbridge_protocol.data import transfer
from hostbridge_protocol.text import HeadAndTail, plain

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

KEYS = st.text(max_size=4) | st.sampled_from(
    ["buffer_paths", "status", "type", "payload", "result", "error", "code", "cell"]
)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**80), 2**80)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)


def trees(leaves):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4), max_leaves=12
    )


JSON, VALUES = trees(SCALARS), trees(SCALARS | st.binary())


@given(VALUES)
@pytest.mark.slow
def test_a_value_survives_packing_and_a_packet(value):
    packet = packets.decode(packets.encode(packets.CALL, 7, *values.pack({"result": value})))
    assert repr(values.unpack(packet.text, packet.buffers)) == repr({"result": value})


@given(VALUES)
@pytest.mark.slow
def test_a_context_survives_its_pieces(value):
    pieces = list(transfer.pieces(*contexts.encode(value)))
    assert repr(contexts.decode(pieces[0]["kind"], bytearray().join(piece["data"] for piece in pieces))) == repr(value)


@given(st.lists(st.binary(), max_size=5), st.integers(1, 40))
def test_packets_come_out_whole_however_the_stream_is_cut(texts, size):
    stream, splitter = b"".join(packets.encode(1, 0, text) for text in texts), packets.Splitter(1 << 20)
    whole = [packet for at in range(0, len(stream), size) for packet in splitter.feed(stream[at : at + size])]
    assert [packets.decode(packet).text for packet in whole] == texts


@given(JSON, st.integers(1, 5), st.integers(0, 1000))
def test_jupyter_reads_our_frames_and_any_change_breaks_the_signature(value, frame, place):
    framer = framing.Framer(b"key")
    frames = framer.frame("comm_msg", json.dumps({"data": value}).encode())
    assert JupyterSession(key=b"key").deserialize(frames[1:], content=False)["content"] == framer.parse(frames).content
    changed = bytearray(frames[frame])
    changed[place % len(changed)] ^= 1
    with pytest.raises(HostError):
        framer.parse([*frames[:frame], bytes(changed), *frames[frame + 1 :]])


@settings(max_examples=500)
@given(
    st.binary() | st.dictionaries(KEYS, JSON).map(lambda data: json.dumps(data).encode()),
    st.lists(st.binary(), max_size=2),
)
@pytest.mark.slow
def test_a_decoder_given_anything_returns_or_refuses(data, buffers):
    decoders = [
        lambda: packets.decode(data),
        lambda: packets.decode(packets.HEADER.pack(packets.HEADER.size + len(data), 1, 0, len(buffers)) + data),
        lambda: packets.Splitter(1000).feed(data),
        lambda: envelopes.read_request(values.unpack(data, buffers)),
        lambda: envelopes.outcome(values.unpack(data)),
        lambda: read_report(values.unpack(data, buffers)),
        lambda: framing.read_comm(framing.Framer(b"").parse([framing.DELIMITER, b"", data, b"", b"", data])),
        lambda: admission.parse(admission.decode(data, SandboxConfig())),
    ]
    for decode in decoders:
        with contextlib.suppress(HostError):  # anything else fails the test
            decode()


@given(st.text(), JSON, st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n"]))
def test_admission_reads_a_request_exactly_however_it_was_saved(code, inputs, encoding, newline):
    text = json.dumps({"code": code, "inputs": inputs}, indent=1, ensure_ascii=False).replace("\n", newline)
    request = admission.parse(admission.decode(text.encode(encoding), SandboxConfig()))
    assert (request.code, repr(request.inputs)) == (code, repr(inputs))


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=40).filter(
    lambda name: name.strip(".")
)


@settings(max_examples=60)
@given(st.dictionaries(NAMES, st.binary(), max_size=5), st.integers(0, 10**6), st.integers(1, 255))
@pytest.mark.slow
def test_a_capsule_round_trips_and_damage_never_gives_wrong_content(files, place, flip):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        parcel = bytearray(parcels.pack(Path(folder), WorkspaceConfig()))
    assert {name: Capsule(io.BytesIO(parcel)).read(name) for name in Capsule(io.BytesIO(parcel)).files} == files
    parcel[place % len(parcel.rstrip(b"\0"))] ^= flip
    with contextlib.suppress(CapsuleError):
        capsule = Capsule(io.BytesIO(parcel))
        assert {name: capsule.read(name) for name in capsule.files} == files


TABLE = {
    name: dataclasses.replace(entry, audience=audience)
    for (name, entry), audience in zip(collect([tools]).items(), itertools.cycle(["anyone", "cells", "top", "person"]))
}
CALLERS = [
    (Caller("person"), {"anyone", "cells", "top", "person"}),
    (Caller("agent"), {"anyone", "cells", "top"}),
    (Caller("agent", depth=1), {"anyone", "cells"}),
    (Caller("run"), {"anyone", "top"}),
    (Caller("run", depth=1), {"anyone"}),
]
GRANTS = st.lists(st.sampled_from([*TABLE, "*", "slow.*", "*.read", "missing"]), max_size=4)


@given(st.lists(st.tuples(GRANTS, st.none() | st.integers(0, 9), st.sampled_from(CALLERS)), max_size=4))
def test_a_plan_narrows_to_exactly_what_is_granted_and_meant_for_the_caller(steps):
    plan = Plan(TABLE)
    for grants, max_calls, (caller, audiences) in steps:
        narrower = plan.narrow(grants, max_calls, caller.audiences)
        named = {name for grant in grants for name in fnmatch.filter(plan.handlers, grant)}
        assert narrower.handlers.keys() == {name for name in named if TABLE[name].audience in audiences}
        assert narrower.max_calls == min({plan.max_calls, max_calls} - {None}, default=None)
        assert (narrower.sha256 == plan.sha256) == (
            (narrower.handlers, narrower.max_calls) == (plan.handlers, plan.max_calls)
        )
        plan = narrower


@given(st.lists(st.text(max_size=30)), st.integers(2, 40))
def test_capped_text_is_a_true_head_and_a_true_tail(pieces, limit):
    keeper, whole, half = HeadAndTail(limit), "".join(pieces), limit // 2
    kept = "".join(map(keeper.feed, pieces)) + keeper.tail()
    cut = len(whole) - 2 * half
    assert kept == (whole if cut <= 0 else f"{whole[:half]}\n[... {cut:,} characters cut ...]\n{whole[-half:]}")
    assert "\x1b" not in plain(whole)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["yes", "no", "cancel", "finish", "tick", "tick"]), max_size=12))
@pytest.mark.slow
def test_in_any_order_of_events_a_receipt_tells_the_truth(events):
    async def play():
        answer, release, ran, receipts = asyncio.get_running_loop().create_future(), asyncio.Event(), [], []

        @handler("write", approval=True)
        async def write():
            ran.append(bool(receipts))
            await release.wait()

        stream = Events()
        stream.listen(CallSettled, lambda event: receipts.append(event.receipt))
        table, approvals = Table(collect([write], check=False)), Approvals(lambda request: asyncio.shield(answer))
        broker = Broker(table, approvals, events=stream, commit=lambda: asyncio.sleep(0))
        broker.submit("1", {"type": "write"}, lambda *_: None)
        for event in events:
            if event in ("yes", "no") and not answer.done():
                answer.set_result(event == "yes")
            elif event == "cancel":
                broker.cancel("1")
            elif event == "finish":
                release.set()
            elif event == "tick":
                for _ in range(3):
                    await asyncio.sleep(0)
        await broker.close(0)
        (receipt,) = receipts
        assert ran == [False] * receipt.dispatched  # it ran at most once, and never after its receipt
        assert not ran or answer.result()
        assert broker.effects == {"ok": "settled", "ambiguous": "ambiguous", "denied": "not_started"}[receipt.outcome]

    asyncio.run(play())


@given(
    st.integers(0, 12),
    st.integers(0, 3000),
    st.lists(st.tuples(st.integers(1, 300), st.floats(0, 1), st.integers(0, 5)), max_size=20),
)
@pytest.mark.slow
def test_no_order_of_calls_overdraws_the_ledger(calls, tokens, wanted):
    async def play():
        ledger, spent = Ledger(BudgetConfig(calls=calls, tokens=tokens, usd=tokens / 2000)), []
        refused = []

        async def call(inputs, share, turns):
            try:
                reservation = await ledger.reserve(inputs, 200, lambda i, o: (i + o) / 1024)
            except HostError:
                refused.append(inputs)
            else:
                for _ in range(turns):
                    await asyncio.sleep(0)
                outputs = int(reservation.max_tokens * share)
                spent.append(Usage(1, inputs, outputs, (inputs + outputs) / 1024) if turns else reservation.worst)
                ledger.settle(reservation, spent[-1])

        await asyncio.wait_for(asyncio.gather(*(call(*one) for one in wanted)), 10)
        usage = ledger.usage
        assert usage == sum(spent, Usage())
        usd = usage.usd + usage.unconfirmed_usd
        assert usage.calls <= calls
        assert usage.tokens <= tokens
        assert usd <= tokens / 2000
        for inputs in refused:  # only a call that could not fit even now, with the shortest of replies
            assert usage.calls == calls or usd + (inputs + 16) / 1024 > tokens / 2000

    asyncio.run(play())
