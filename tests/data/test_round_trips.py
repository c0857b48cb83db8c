"""Nothing changes on its way through a blob, and what cannot travel is refused by name and place."""

import collections
import datetime as dt
import decimal
import uuid
from pathlib import Path, PurePosixPath
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpys

from blobs import assert_same, blob, through
from hostbridge_protocol import contexts
from hostbridge_protocol.client.blocking import outcome
from hostbridge_protocol.values import UnsendableError

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), max_examples=60
)
PARIS = ZoneInfo("Europe/Paris")
ZONES = st.sampled_from([None, dt.UTC, PARIS, dt.timezone(dt.timedelta(seconds=-3601), "odd")])
HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(st.sampled_from('a1é\0"\ud83d\ude00'), max_size=3),
    st.binary(max_size=80),
    st.dates(),
    st.times(timezones=ZONES),
    st.datetimes(dt.datetime(2, 1, 1), dt.datetime(9998, 1, 1), timezones=st.sampled_from([None, dt.UTC])),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
)
KEYS = st.recursive(HASHABLE, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2), max_leaves=3)
LEAVES = HASHABLE | st.floats() | st.decimals() | st.complex_numbers() | st.datetimes(timezones=ZONES)
VALUES = st.recursive(
    LEAVES | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS | st.just("\0"), inner, max_size=4),
    max_leaves=10,
)
DAYS = pd.date_range("2026-10-24", periods=3)
COLUMNS = {
    **{kind: np.array([1, 0, 2], kind) for kind in ("?", "i1", "u8", "f4", "f8", "c16", "M8[s]", "m8[ns]")},
    **{kind: pd.array([1, None, 0], kind) for kind in ("Int8", "UInt64", "Float32", "boolean", "int64[pyarrow]")},
    **{kind: pd.array(["é", None, ""], kind) for kind in ("string[python]", "string[pyarrow]", "category")},
    "str": pd.array(["a", None, "b"], pd.StringDtype("pyarrow", np.nan)),
    "python str": pd.array(["\udce9", None, "b"], pd.StringDtype("python", np.nan)),
    "NaN beside NA": pd.arrays.FloatingArray(np.array([np.nan, 0, 1]), np.array([False, True, False])),
    "object text": np.array(["a", "b", "c"], object),
    "object numbers": np.array([1, 2.0, True], object),
    "object dates": np.array([dt.datetime(2026, 1, 1)] * 3, object),
    "missing": np.array([None, np.nan, pd.NA], object),
    "mixed": pd.Series([(1, [2]), {1: decimal.Decimal("1.0")}, pd.NaT]).to_numpy(),
    "uuids": np.array([uuid.UUID(int=1), None, uuid.UUID(int=2**127)], object),
    "ordered": pd.Categorical([3, None, 1], [3, 2, 1], ordered=True),
    "range categories": pd.Categorical([0, 1, 1], range(3)),
    "bins": pd.cut([1, 5, 9], 2),
    "zoned": DAYS.tz_localize(PARIS).insert(1, pd.NaT)[:3].array,
    "utc": DAYS.tz_localize("UTC").as_unit("ms").array,
    "offset": DAYS.tz_localize("+05:30").array,
    "periods": pd.PeriodIndex(["2026-01", None, "2026-07"], freq="Q-NOV").array,
    "intervals": pd.arrays.IntervalArray.from_tuples([(0, 1), None, (2, 3)], closed="both"),
    "zoned intervals": pd.interval_range(pd.Timestamp("2026", tz=PARIS), periods=3).array,
    "sparse": pd.arrays.SparseArray([0, 0, 3], fill_value=0),
    "sparse NaN": pd.arrays.SparseArray([np.nan, 1, np.nan], kind="block"),
    "arrow list": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "arrow struct": pd.array([{"a": "x"}, None, {}], pd.ArrowDtype(pa.struct([("a", pa.string())]))),
    "arrow zoned": pd.array([0, None, 1], pd.ArrowDtype(pa.timestamp("s", "Europe/Paris"))),
    "arrow dictionaries": pd.arrays.ArrowExtensionArray(pa.chunked_array([pa.array(part).dictionary_encode() for part in (["a"], ["a", "b"])])),
}  # fmt: skip
INDEXES = {
    "range": pd.RangeIndex(10, 1, -3, name=("a", 1)),
    "repeats": pd.Index(["a", "a", None], name=0),
    "mixed": pd.Index([1, "1", None], object),
    "tuples": pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
    "levels": pd.MultiIndex.from_arrays([DAYS.tz_localize(PARIS), ["b", None, "a"]], names=["day", None]),
    "unused levels": pd.MultiIndex.from_product([range(2), pd.CategoricalIndex(["x", "y"])])[1:],
    "days": DAYS.tz_localize(PARIS),
    "daily over a clock change": pd.date_range("2026-10-24", periods=3, tz=PARIS),
    "backwards": DAYS[::-1],
    **{freq: pd.date_range("2026", periods=3, freq=freq) for freq in ("15min", "W-TUE", "QS-FEB", "BYE", "bh", "SME")},
    "holidays": pd.bdate_range("2026", periods=3, freq="C", holidays=["2026-01-02"]),
    "months": pd.date_range("2026-01-15", periods=3, freq=pd.DateOffset(months=1)),
    "durations": pd.timedelta_range("1h", periods=3, freq="2h"),
    "periods": pd.period_range("2026", periods=3, freq="2M"),
    "intervals": pd.interval_range(0, 3),
    "categories": pd.CategoricalIndex(["b", "a", "b"], ordered=True),
    "nullable": pd.Index([1, None, 2], "Int16"),
}


def series(values):
    return pd.Series(values, dtype=values.dtype)


@seeded
@given(VALUES)
@pytest.mark.slow
def test_the_standard_librarys_values_are_exact_in_any_nesting(value):
    assert_same(through(value), value)
    assert blob(through(value)) == blob(value)


@seeded
@given(
    numpys.arrays(
        numpys.scalar_dtypes() | numpys.array_dtypes(), numpys.array_shapes(min_dims=0, min_side=0, max_side=3)
    )
)
@pytest.mark.slow
def test_an_array_is_exact_however_it_lies_in_memory(array):
    for view in (array, array.T, array[..., ::-2] if array.ndim else array):
        assert_same(got := through(view), view)
        assert got.flags.writeable


@seeded
@given(st.data())
@pytest.mark.slow
def test_a_frame_is_exact_whatever_its_columns_and_labels(data):
    names = data.draw(st.lists(st.sampled_from(list(COLUMNS)), max_size=5))
    frame = pd.DataFrame({at: series(COLUMNS[name]) for at, name in enumerate(names)}, range(3))
    frame.index = data.draw(st.sampled_from(list(INDEXES.values())))
    labels = data.draw(st.lists(KEYS, min_size=len(names), max_size=len(names)))
    frame.columns = pd.Index(labels, object, tupleize_cols=False)
    frame = frame.iloc[data.draw(st.slices(3))]
    assume(getattr(frame.index, "freqstr", None) not in ("-1bh", "-2bh"))
    assert_same(through(frame), frame)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_keeps_its_dtype_and_can_be_changed(name):
    column = series(COLUMNS[name]).rename((name, 1))
    for value in (column, column[:0], column.to_frame(), column.array):
        assert_same(through(value), value)
        facts, chunks = contexts.encode(value)
        assert_same(contexts.decode(facts["kind"], bytearray().join(chunks)), value)
    if "sparse" not in name and "arrow" not in name:
        got, twin = through(column.to_frame()), column.to_frame().copy()
        got.iloc[0, 0] = twin.iloc[0, 0] = column.iloc[2]
        assert_same(got, twin)


@pytest.mark.parametrize("name", INDEXES)
def test_labels_are_kept_on_both_axes(name):
    frame = pd.DataFrame(np.eye(3), INDEXES[name], INDEXES[name])
    for value in (frame, frame.iloc[:0, :0], frame.sum(), frame.index):
        assert_same(through(value), value)


def with_extras():
    frame = pd.DataFrame({"a": [1]}).set_flags(allows_duplicate_labels=False)
    frame.attrs = {"since": dt.date(2026, 1, 1), "shape": (1, 1)}
    return frame


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        with_extras,
        lambda: pd.DataFrame(np.arange(30_000).reshape(-1, 3), copy=False),
        lambda: pd.DataFrame({"a": np.arange(10_000), "b": 1, "text": series(np.array(["é"] * 10_000, object))}),
        lambda: series(np.array(["\udce9"] * 10_000, object)),
        lambda: pd.DataFrame({at: [1 if at % 2 else 1.0] for at in range(120)}),
        lambda: [pd.Timestamp(1, tz=PARIS), pd.Timestamp("2026-10-25 01:30Z").tz_convert(PARIS), pd.Timedelta(1)],
        lambda: {pd.Period("2026-01"): pd.Interval(0, 1.5), pd.Timestamp("2026").as_unit("s"): pd.NA},
        lambda: [np.datetime64(1, "ns"), np.timedelta64(1, "M"), np.longdouble(1) / 3],
        lambda: np.array([[1, None], [(2,), np.eye(1)]], object),
        lambda: np.array(["é", None], np.dtypes.StringDType(na_object=None)),
        lambda: np.zeros(2, np.dtype([("名", "i1"), ("b", ">f8", (2,))], align=True)),
        lambda: dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=PARIS),
    ],
)
def test_a_rare_value_is_exact(make):
    assert_same(through(make()), make())


def test_an_int_of_any_size_travels():
    assert through([-(10**5000)]) == [-(10**5000)]
    assert contexts.encode([10**5000])[0]["kind"] == "data"


def test_only_tuples_numpy_scalars_and_subclasses_of_plain_types_change():
    sent = {(1, np.int8(2)): (np.float32(0.5), np.datetime64("2026-01-02"), collections.Counter([1]), {(np.True_,)})}
    assert_same(through(sent), {(1, 2): [0.5, dt.date(2026, 1, 2), {1: 1}, {(True,)}]})


def test_dateutils_zones_arrive_as_the_standard_librarys():
    tz = pytest.importorskip("dateutil.tz")
    sent = [dt.datetime(2026, 7, 1, tzinfo=zone) for zone in (tz.UTC, tz.tzoffset(None, 60), tz.gettz("Europe/Paris"))]
    assert [one.tzinfo for one in through(sent)] == [dt.UTC, dt.timezone(dt.timedelta(minutes=1)), PARIS]


def circular():
    loop = []
    loop.append(loop)
    return loop


class Table(pd.DataFrame):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": [1, object()]}, "df['a'][1] is of type object"),
        (lambda: {1: range(3)}, "df[1] is of type range, which cannot cross the bridge; use list()"),
        (lambda: {len: 1}, "df.keys() is of type builtin_function_or_method"),
        (lambda: [pd.DataFrame({"n": 1, "f": [1, len]})], "df[0]['f'][1] is of type builtin"),
        (lambda: pd.Series([1], [Path("a")]), "df.index[0] is of type PosixPath"),
        (lambda: pd.DataFrame({"p": [Path("a")]}), "df['p'][0] is of type PosixPath"),
        (lambda: PurePosixPath("a"), "df is of type PurePosixPath"),
        (lambda: {"t": Table()}, "df['t'] is of type Table"),
        (lambda: pd.DataFrame({"a": [1]}).groupby("a"), "df is of type DataFrameGroupBy"),
        (lambda: np.ma.masked_array([1]), "df is of type MaskedArray"),
        (lambda: np.zeros(1, [("a", object)]), "df is an array of dtype [('a', 'O')]"),
        (lambda: pd.DataFrame({"u": pd.array([bytes(16)], pd.ArrowDtype(pa.uuid()))}), "df['u'] is of the Arrow ext"),
        (lambda: dt.time(tzinfo=dt.tzinfo()), "df is in a time zone of type tzinfo"),
        pytest.param(
            lambda: pd.Series(0, INDEXES["bh"][::-1]),
            "df.index is an index with the freq",
            marks=pytest.mark.skipif(pd.__version__ >= "3", reason="only pandas 2 disowns this freq"),
        ),
        (circular, "df[0][0][0][0] is circular"),
    ],
)
def test_what_cannot_travel_is_refused_by_name_and_place_in_one_line(make, message):
    for send in (contexts.upload, contexts.sendable):
        with pytest.raises(UnsendableError) as caught:
            outcome(send(None, make(), "df"))
        assert str(caught.value).startswith(message)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("value", [None, {"1": [b"a", 2**70]}, {"$data": "data-" + "0" * 64, "description": ""}])
def test_what_json_carries_exactly_needs_no_blob(value):
    assert outcome(contexts.received(None, outcome(contexts.sendable(None, value)))) == value
