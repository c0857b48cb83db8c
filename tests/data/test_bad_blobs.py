"""A blob that is damaged or forged gives an error, and runs nothing."""

import datetime as dt
import io
import json
import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from blobs import blob
from hostbridge import HostError
from hostbridge_protocol import contexts
from hostbridge_protocol.client.blocking import outcome
from hostbridge_protocol.data import reading
from hostbridge_protocol.data.nodes import node
from hostbridge_protocol.data.writing import HEADER, MAGIC

ran = []


def run():
    ran.append("the sender's code")


class Payload:
    def __reduce__(self):
        return run, ()


class Extension(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "tests.extension")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, data):
        run()
        return cls()


def forged(tree, part=b""):
    text = json.dumps(tree).encode()
    return HEADER.pack(MAGIC, len(text)) + text + part


def with_part(tag, data):
    return forged(node(tag, node("part", len(data))), data)


def npy(array):
    np.lib.format.write_array(file := io.BytesIO(), array, (2, 0))
    return file.getvalue()


def stream(column, **options):
    table = pa.table([column], [""])
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return with_part("arrow", file.getvalue())


def texts(offsets, data):
    buffers = [None, pa.py_buffer(np.array(offsets, "i8")), pa.py_buffer(data)]
    return stream(pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers))


def deltas():
    parts = [pa.array(part).dictionary_encode() for part in (["a"], ["a", "b"])]
    return stream(pa.chunked_array(parts), emit_dictionary_deltas=True)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: pickle.dumps([Payload(), "padding"]), "not in a format"),
        (lambda: with_part("npy", npy(np.array([Payload()]))), "pickles"),
        (lambda: with_part("npy", npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")), "shape"),
        (lambda: with_part("npy", npy(np.array([2**31], "<u4")).replace(b"<u4", b"<U1")), "not Unicode"),
        (lambda: stream(pa.array(np.zeros(10**5)), compression="zstd"), "compressed"),
        (lambda: stream(pa.Array.from_buffers(pa.null(), 10**9, [None])), "far more items"),
        (lambda: stream(pa.array([0], pa.timestamp("s", "dateutil//etc/passwd"))), "time zone"),
        (lambda: stream(pa.DictionaryArray.from_arrays([7], ["a"], safe=False)), "out of bounds"),
        (deltas, "deltas"),
        (lambda: texts([0, 1], b"\xff"), "UTF8"),
        (lambda: texts([0, 1, 2], "é".encode()), "UTF8"),
        (lambda: texts([0, 9000, 2], b"ab"), "ffset"),
        (lambda: forged(node("os.system", "true")), "does not know"),
        (lambda: forged(node("freq", "__builtins__", 1, False, {})), "unknown freq"),
        (lambda: forged(node("zone", "../../etc/passwd")), "time zone"),
        (lambda: forged(node("Timestamp", 0, "s", "dateutil//etc/passwd")), "time zone"),
        (lambda: forged(node("range", 0, 10**12, 1, None)), "far more items"),
        (lambda: forged(node("series", 10**12, None, None, {}, True)), "wrong kind"),
        (lambda: forged(node("set", [n * (2**61 - 1) for n in range(300)])), "share a hash"),
        (lambda: forged([node("bytes", 2), node("bytes", -2), node("bytes", 2)], b"ab"), "cut short"),
        (lambda: forged(1, b"more"), "belong to nothing"),
        (lambda: with_part("npy", npy(np.zeros((10**12, 0)))), "far more items"),
        (lambda: HEADER.pack(MAGIC, 10**5) + b"[" * 10**5, "Recursion"),
        *(
            (lambda name=name: forged(node("file", name, node("part", 1)), b"a"), "name")
            for name in ("../a", "/tmp/a", "a/../../../b", "", "a\0", "a" * 256)
        ),
    ],
)
def test_a_forged_blob_is_refused(make, problem, tmp_path):
    with pytest.raises(HostError, match=problem):
        reading.decode(memoryview(make()), tmp_path / "in" / "files")
    assert (ran, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize("nested", [False, True])
def test_an_extension_type_that_the_caller_has_registered_is_not_built(nested):
    column = pa.ExtensionArray.from_storage(Extension(), pa.array([1]))
    data = stream(pa.ListArray.from_arrays([0, 1], column) if nested else column)
    pa.register_extension_type(Extension())
    ran.clear()
    try:
        with pytest.raises(HostError, match="extension type"):
            reading.decode(memoryview(data))
    finally:
        pa.unregister_extension_type("tests.extension")
    assert ran == []


@pytest.mark.parametrize("claimed", ["data", "dataframe"])
def test_a_pickle_is_never_loaded_whatever_it_is_called(claimed):
    data = pickle.dumps([Payload(), "padding"])

    async def request(type, payload):
        return {"kind": "dataframe", "size": len(data), "data": data}

    marker = contexts.Marker(f"{claimed}-{'0' * 64}", "")
    for reading_it in (contexts.received(request, marker.to_reply()), contexts.download(request, marker.handle)):
        with pytest.raises(HostError, match="format"):
            outcome(reading_it)
    assert ran == []


def test_an_answer_past_the_limit_is_refused_from_its_size():
    async def request(type, payload):
        return {"kind": "data", "size": 1 << 40, "data": b""}

    with pytest.raises(HostError, match="the limit is"):
        outcome(contexts.received(request, contexts.Marker(f"data-{'0' * 64}", "").to_reply()))


@pytest.mark.slow
def test_a_damaged_blob_gives_an_error_or_a_value_that_can_be_used():
    days = pd.date_range("2026", periods=2, tz="Europe/Paris")
    columns = {"s": pd.array(["é", None], "string[pyarrow]"), "c": pd.Categorical([1, 2]), "n": pd.array([1, None])}
    whole, chance, refused = blob([pd.DataFrame(columns, days), {dt.date.min}]), random.Random(0), 0
    for _ in range(400):
        damaged = whole[: chance.choice([None, None, None, chance.randrange(1, len(whole))])]
        damaged[chance.randrange(len(damaged))] = chance.choice(b"\0\x01\x7f\xff19")
        try:
            frame, _ = reading.decode(memoryview(damaged))
        except HostError as error:
            refused += error.code == "invalid_result"
        else:
            assert len(frame.iloc[:, 0].tolist()) == len(frame)
    assert 200 < refused < 400
