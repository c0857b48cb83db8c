"""A guest's memory: equal to its image at the start, whatever went before, and closed on every side."""

import ctypes
import mmap
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import wasmtime
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hostbridge import Sandbox
from hostbridge.sandbox.wasm import artifact, memory
from hostbridge.sandbox.wasm.engine import THREAD_STACK_BYTES, new_config
from hostbridge.sandbox.wasm.machine import Instance, Machine
from hostbridge.util import paths
from hostbridge_protocol import packets, values

PAGE, WASM_PAGE = mmap.PAGESIZE, 1 << 16
MADV_PAGEOUT = 21
AFTERWARDS = ("nothing", "paged out", "no pagemap")
DEEP = "import json\ntry: json.loads('[' * 100_000)\nexcept RecursionError: pass"
RUNS = {
    "41 + 1": "ok",
    "import json, builtins; json.mark = builtins.divmod = None": "ok",
    "import sqlite3; sqlite3.connect(':memory:').execute('select 1'); print(end='')": "ok",
    "held = [b'x' * 10**6 for _ in range(20)]": "ok",
    "held = []\nwhile True: held.append(b'x' * 10**7)": "MemoryError",
    "held = list(map(str, range(20_000))); import os; os.abort()": "trap",
    "def f(): f()\nf()": "RecursionError",
    DEEP: "ok",
    "import gc; gc.unfreeze(); gc.collect()": "ok",
}
PROBE = """(module (memory 0)
  (func (export "load") (param i32) (result i32) (i32.load8_u (local.get 0)))
  (func (export "load_far") (param i32) (result i32) (i32.load8_u offset=0x1ff0000 (local.get 0)))
  (func (export "load_farthest") (param i32) (result i32) (i32.load8_u offset=0xffffffff (local.get 0)))
  (func (export "store") (param i32) (i64.store (local.get 0) (i64.const -1)))
  (func (export "fill") (param i32) (memory.fill (local.get 0) (i32.const 1) (i32.const 8)))
  (func (export "grow") (param i32) (result i32) (memory.grow (local.get 0))))"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the image is always mapped afresh")


@pytest.fixture(scope="module")
def machine(guest):
    return Machine(artifact.locate(paths.cache(), []))


@pytest.fixture(scope="module")
def deep_thread():
    usual = threading.stack_size(THREAD_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        threading.stack_size(usual)
        yield lambda *call: thread.submit(*call).result()


@pytest.fixture(scope="module")
def images(machine, deep_thread, tmp_path_factory):
    guest = Instance(machine, 1 << 30, {})
    assert deep_thread(run, guest, "table = [str(n) for n in range(100_000)]", "setup") == "ok"
    (prepared := tmp_path_factory.mktemp("images") / "prepared").write_bytes(guest.to_image())
    guest.close()
    return {"plain": Path(machine.image), "prepared": prepared}


def run(guest, code, mode="program"):
    try:
        guest.warm("/")
        packet = guest.execute(packets.encode(packets.EXECUTE, 0, *values.pack({"mode": mode, "code": code})))
    except wasmtime.WasmtimeError:
        return "trap"
    return values.unpack(packets.decode(packet).text).get("error", {"type": "ok"})["type"]


def differing_pages(own, image):
    assert len(own) == len(image)
    if image.startswith(own):  # which compares far faster than a view does
        return []
    return [at // PAGE for at in range(0, len(image), PAGE) if not image.startswith(own[at : at + PAGE], at)]


@pytest.mark.parametrize("kind", ["plain", "prepared"])
@pytest.mark.slow
def test_a_guest_starts_with_its_image_byte_for_byte_after_any_runs(machine, deep_thread, images, kind, monkeypatch):
    image, restored, pagemap = images[kind].read_bytes(), set(), memory._PAGEMAP

    @settings(max_examples=8, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.tuples(st.sampled_from(list(RUNS)), st.sampled_from(AFTERWARDS)), min_size=2, max_size=5))
    @example([(code, afterwards) for code in RUNS for afterwards in AFTERWARDS])
    def check(history):
        for code, afterwards in [*history, ("41 + 1", "nothing")]:
            guest = Instance(machine, 80 << 20, {}, str(images[kind]))
            try:
                restored.add(guest.restored)
                assert differing_pages(machine.memory.contents(), image) == []
                assert deep_thread(run, guest, code) == RUNS[code]
            finally:
                guest.close()
            monkeypatch.setattr(memory, "_PAGEMAP", "/dev/null" if afterwards == "no pagemap" else pagemap)
            if afterwards == "paged out":  # with no swap, only the pages of the file go
                place = map(ctypes.c_size_t, (machine.memory.start, machine.memory.size))
                ctypes.CDLL(None).madvise(*place, MADV_PAGEOUT)

    check()
    assert restored == {False, sys.platform == "linux"}


@pytest.mark.slow
async def test_a_run_that_timed_out_leaves_nothing_in_the_image_or_in_a_worker(guest):
    async with Sandbox(timeout_s=0.5) as sandbox:
        late = await sandbox.run("import json; json.mark = 1\nwhile True: pass")
        after = [await sandbox.run("import json; hasattr(json, 'mark')") for _ in range(4)]
    assert late.status == "timeout"
    assert [response.result for response in after] == [False] * 4
    assert late.execution_ref["worker_pid"] not in [response.execution_ref["worker_pid"] for response in after]
    assert artifact.verify(artifact.locate(paths.cache(), [])) == late.execution_ref["artifact_sha256"]


def test_the_deepest_recursion_stays_clear_of_the_lowest_addresses(machine, deep_thread):
    guest = Instance(machine, 80 << 20, {})
    before = bytes(machine.memory.contents()[:PAGE])
    nested = "a = []\nfor _ in range(50_000): a = [a]\ntry: repr(a)\nexcept RecursionError: pass"
    outcomes = [deep_thread(run, guest, code) for code in (DEEP, nested)]
    after = bytes(machine.memory.contents()[:PAGE])
    guest.close()
    assert outcomes == ["ok", "ok"]
    assert after == before


class Probe:
    """A few instructions in place of CPython, on a small image."""

    def __init__(self, folder):
        self.memory = memory.Memory()
        self.image = os.urandom(4 * WASM_PAGE)
        self._file = folder / "image"
        self._file.write_bytes(self.image)
        self._engine = wasmtime.Engine(new_config(self.memory))
        self._module = wasmtime.Module(self._engine, PROBE)
        self.store = None

    def renew(self):
        if self.store:
            self.store.close()
        restored = self.memory.renew(str(self._file))
        self.instantiate()
        return restored

    def instantiate(self):
        self.store = wasmtime.Store(self._engine)
        self._exports = wasmtime.Instance(self.store, self._module, []).exports(self.store)

    def __call__(self, name, number):
        return self._exports[name](self.store, ctypes.c_int32(number).value)


@pytest.fixture
def probe(tmp_path):
    probe = Probe(tmp_path)
    probe.renew()
    yield probe
    probe.store.close()


def test_any_writes_are_undone_and_grown_memory_comes_back_as_zeros(probe):
    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.integers(0, 3), st.lists(st.floats(0, 1)))
    def check(growth, places):
        probe.renew()
        assert differing_pages(probe.memory.contents(), probe.image) == []
        assert probe("grow", growth) == 4
        assert bytes(probe.memory.contents()[len(probe.image) :]) == bytes(growth * WASM_PAGE)
        for place in places:
            probe("store", int(place * (probe.memory.size - 8)))

    check()


@on_linux
def test_a_page_that_is_in_swap_is_restored(probe, monkeypatch):
    # A process cannot put its pages in swap where there is none, so the kernel's answer is edited to say so.
    def all_copies_in_swap(*arguments, pread=os.pread):
        entries = bytearray(pread(*arguments))
        entries[7::8] = bytes(0x40 if flags & 0xE0 == 0x80 else flags for flags in entries[7::8])
        return bytes(entries)

    probe("store", 2 * WASM_PAGE)
    monkeypatch.setattr(os, "pread", all_copies_in_swap)
    assert probe.renew() is True
    assert differing_pages(probe.memory.contents(), probe.image) == []


@pytest.mark.parametrize("pagemap", ["/no/such/file", "/dev/null", "/dev/zero"])
def test_the_image_is_mapped_afresh_where_the_system_does_not_tell_of_copies(probe, monkeypatch, pagemap):
    probe("store", 2 * WASM_PAGE)
    monkeypatch.setattr(memory, "_PAGEMAP", pagemap)
    assert probe.renew() is False
    assert differing_pages(probe.memory.contents(), probe.image) == []


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("load", 4 * WASM_PAGE),
        ("load", 5 * WASM_PAGE),
        ("load", 2**31),
        ("load", 2**32 - 1),
        ("load_far", 0),
        ("load_far", 2**32 - 1),
        ("load_farthest", 1),
        ("load_farthest", 2**32 - 1),
        ("store", 4 * WASM_PAGE - 7),
        ("store", 2**32 - 1),
        ("fill", 4 * WASM_PAGE - 7),
    ],
)
def test_an_access_past_the_end_traps_even_where_the_last_guest_had_memory(probe, name, address):
    assert probe("grow", 1024) == 4
    probe("store", 5 * WASM_PAGE)
    probe.renew()
    assert probe("load", 4 * WASM_PAGE - 1) == probe.image[-1]
    with pytest.raises(wasmtime.Trap, match="out of bounds"):
        probe(name, address)


@on_linux
def test_both_guards_and_all_that_is_not_yet_memory_are_mapped_with_no_access(probe):
    probe("grow", 2)
    probe.renew()
    spans = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
    closed = [[int(end, 16) for end in span.split("-")] for span, access in spans if access == "---p"]
    start, guard = probe.memory.start, memory.GUARD_BYTES
    for low, high in ((start - guard, start), (start + len(probe.image), start + 2**32 + guard)):
        assert any(first <= low and high <= last for first, last in closed)


def test_a_memory_is_never_shared_nor_lent_again_as_it_is(probe):
    first = probe.store
    with pytest.raises(RuntimeError, match="still has the memory"):
        probe.memory.renew("any")
    with pytest.raises(wasmtime.WasmtimeError, match="has been used"):
        probe.instantiate()
    first.close()
    with pytest.raises(wasmtime.WasmtimeError, match="has been used"):
        probe.instantiate()


def test_code_that_counts_on_a_wider_guard_gets_no_memory(probe):
    probe.store.close()
    probe.memory.renew(str(probe._file))
    config = new_config(probe.memory)
    config.memory_guard_size = 2 * memory.GUARD_BYTES
    engine = wasmtime.Engine(config)
    with pytest.raises(wasmtime.WasmtimeError, match="another memory"):
        wasmtime.Instance(wasmtime.Store(engine), wasmtime.Module(engine, PROBE), [])
