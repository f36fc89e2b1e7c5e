import collections
import dataclasses
import hashlib

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from samebits import fingerprint

Point = dataclasses.make_dataclass("Point", ["x"])
X = torch.arange(6.0).view(2, 3)


def test_the_format_is_fixed():
    assert fingerprint(X) == hashlib.sha256(b"float32[2, 3]\0" + X.numpy().tobytes()).hexdigest()
    value = {"a": [X, 1, 1.5, True, None, "text", b"bytes", 2j], 3: {4, 5}, "b": X.bfloat16().to_sparse()}
    assert fingerprint(value) == "fd5f45688efd1ce3d55cb4129b07925adabfbfa409941db696063d452fda49bb"


def test_values_that_differ():
    values = [X, X.t(), X.view(3, 2), X.double(), X.flip(0), X.view(torch.int32), [X], [[X]], {"x": X}, {"y": X}]
    values += [0, 0.0, -0.0, False, None, "", b"", [], {}, set(), "0", 0j, torch.tensor(0.0), torch.tensor(-0.0)]
    values += [[1, 2], [2, 1], [[1], 2], [1, [2]], {1: 2}, {2: 1}, {"1": 2}, ["ab", "c"], ["a", "bc"], 10**5000]
    values += [X.to_sparse(), torch.zeros(0, 2), torch.zeros(2, 0), np.array(["a"]), np.ma.array([1, 2], mask=[0, 1])]
    assert len(set(map(fingerprint, values))) == len(values)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (X, X.t().contiguous().t()),
        (X, nn.Parameter(X)),
        (X, X.numpy()),
        (X, X.numpy().astype(">f4")),
        (X[0, 1], np.float32(1)),
        (torch.tensor([1j]).conj(), torch.tensor([complex(0, -1)])),
        ({"a": 1, "b": 2}, collections.OrderedDict(b=2, a=1)),
        ([1, 2], (1, 2)),
        (Point(X), {"x": X}),
        (np.array([1, "a"], object), [1, "a"]),
    ],
)
def test_values_that_are_the_same(one, other):
    assert fingerprint(one) == fingerprint(other)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.sampled_from([torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int16]), st.data())
def test_every_bit_counts(dtype, data):
    raw = torch.tensor(data.draw(st.lists(st.integers(0, 255), min_size=16, max_size=16)), dtype=torch.uint8)
    before = fingerprint(raw.view(dtype))
    raw[data.draw(st.integers(0, 15))] ^= 1 << data.draw(st.integers(0, 7))
    assert fingerprint(raw.view(dtype)) != before


def test_modules_and_optimizers():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    seen = [fingerprint([model, optimizer])]
    for change in (lambda: model(X).sum().backward(), optimizer.step, lambda: optimizer.param_groups[0].update(lr=1)):
        change()
        seen.append(fingerprint([model, optimizer]))
    assert len(set(seen)) == 4
    assert fingerprint(model) == fingerprint(model.state_dict())
    assert fingerprint(model.parameters()) == fingerprint(list(model.parameters()))


def test_nothing_is_passed_over():
    loop = []
    loop.append(loop)
    for value, message in [
        ({"a": [1, object()]}, r"value\['a'\]\[1\], whose type is object"),
        (nn.Linear, "the class Linear"),
        (nn.Linear(1, 1, device="meta"), "holds no data"),
        (loop, "contains itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fingerprint(value)


def test_tables_count_with_their_labels_and_each_column_in_its_dtype():
    tables = [pd.Series([2, 1], index=labels) for labels in (["cat", "dog"], ["dog", "cat"])]
    tables += [pd.DataFrame({name: [number], "z": [0.5]}) for name in "ab" for number in (2**60, 2**60 + 1)]
    assert len(set(map(fingerprint, tables))) == len(tables)
    assert fingerprint(tables[2]) == fingerprint(tables[2].copy())
