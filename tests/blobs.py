"""For the tests of data: a value's way through a blob, and whether it came out the same."""

import datetime as dt

import numpy as np
import pandas as pd

from hostbridge_protocol.data import reading
from hostbridge_protocol.data.writing import Writer


def blob(value):
    return bytearray().join(Writer(value, "value", up=True).chunks())


def through(value):
    return reading.decode(memoryview(blob(value)))


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, pd.DataFrame):
        assert_same(got.index, sent.index)
        assert_same(got.columns, sent.columns)
        assert_same(got.attrs, sent.attrs)
        assert got.flags == sent.flags
        for at in range(sent.shape[1]):
            assert_same(got.iloc[:, at].array, sent.iloc[:, at].array)
    elif isinstance(sent, pd.Series):
        assert_same([got.index, got.name, got.array, got.attrs], [sent.index, sent.name, sent.array, sent.attrs])
    elif isinstance(sent, pd.MultiIndex):
        assert_same([*got.levels, *got.codes], [*sent.levels, *sent.codes])
    elif isinstance(sent, pd.Index):
        assert_same([got.name, got.array], [sent.name, sent.array])
        assert getattr(got, "freq", None) == getattr(sent, "freq", None)
    elif type(sent) is pd.arrays.NumpyExtensionArray:
        assert_same(got.to_numpy(), sent.to_numpy())
    elif isinstance(sent, pd.api.extensions.ExtensionArray):
        assert (got.dtype, repr(got.dtype)) == (sent.dtype, repr(sent.dtype))
        assert list(map(repr, got)) == list(map(repr, sent))
    elif isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        if sent.dtype.kind in "OT":
            assert_same(got.tolist(), sent.tolist())
        else:
            assert repr(got.tolist()) == repr(sent.tolist())
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for one, other in zip(got, sent, strict=True):
            assert_same(one, other)
    elif isinstance(sent, set | frozenset):
        assert got == sent
        assert sorted(type(one).__name__ for one in got) == sorted(type(one).__name__ for one in sent)
    else:
        assert repr(got).replace("ZoneInfo.no_cache", "ZoneInfo") == repr(sent)
        if isinstance(sent, dt.datetime) and sent is not pd.NaT:
            assert (got.utcoffset(), getattr(got, "unit", None)) == (sent.utcoffset(), getattr(sent, "unit", None))
