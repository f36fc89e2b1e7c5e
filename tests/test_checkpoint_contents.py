"""`samebits diff` reads what checkpoints ordinarily hold, and calls only the same values the same."""

import argparse
import collections
import dataclasses
import enum
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import samebits
from samebits.checkpoints.compare import compare
from samebits.errors import SamebitsError


class Strategy(enum.Enum):
    EPOCH, STEPS, NEVER = "epoch", "steps", "never"


class Node:
    """As in OmegaConf, each value is a node that knows its parent."""

    class Metadata:
        def __init__(self, key):
            self.key = key

    def __init__(self, value, key=None, parent=None):
        self._metadata, self._parent = Node.Metadata(key), parent
        if isinstance(value, dict):
            self._content = {key: Node(each, key, self) for key, each in value.items()}
        else:
            self._val = value


@dataclasses.dataclass
class Arguments:
    rate: float


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


class Steps(list):
    pass


class Table(dict):
    pass


class Scaled(torch.Tensor):
    pass


def scaled(scale):
    tensor = torch.ones(2).as_subclass(Scaled)
    tensor._scale = scale
    return tensor


def quantized(scale):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.zeros(2), scale, 0, torch.qint8)


def long_doubles(last):
    """Long enough for `repr` to leave out the middle."""
    array = np.ones(2000, np.longdouble)
    array[1000] += last
    return array


EPSILON = np.finfo(np.longdouble).eps
RECORD = np.dtype([("flag", "u1"), ("x", "f8", (2,))], align=True)
#: Values that differ, of the kinds that `save_checkpoint` takes too.
PLAIN = {
    "dtype": (np.zeros(4, np.int32), np.zeros(4, np.float32)),
    "shape": (np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2)),
    "large dtype": (np.zeros(2000, np.int32), np.zeros(2000, np.float32)),
    "large shape": (np.zeros((20, 100)), np.zeros((100, 20))),
    "empty shape": (np.zeros((0, 2)), np.zeros((2, 0))),
    "scalar": (np.int32(0), np.float32(0)),
    "long double": (long_doubles(0), long_doubles(EPSILON)),
    "complex long double": (long_doubles(0) * 1j, long_doubles(EPSILON) * 1j),
    "strings": (np.array(["a"]), np.array(["b"])),
    "time unit": (np.array([1], "M8[s]"), np.array([1], "M8[ms]")),
    "tuple": ([1, 2], (1, 2)),
    "tuple of tensors": ([torch.ones(1)], (torch.ones(1),)),
    "empty": ({}, []),
    "empty set": (set(), ()),
    "keys": ({0: 1}, {"0": 1}),
    "zero": (0.0, -0.0),
    "nan": ([float("nan")], [-float("nan")]),
    "number": (1, 1.0),
    "truth": ([1], [True]),
    "bytes": (b"a", "YQ=="),
    "path": (Path("a"), Path("b")),
    "dtype name": (torch.float16, torch.bfloat16),
    "device": (torch.device("cuda:0"), torch.device("cuda:1")),
    "namespace": (argparse.Namespace(rate=1), argparse.Namespace(rate=2)),
    "deque": (collections.deque([1], 2), collections.deque([1], 3)),
}
OBJECTS = {
    "enum": (Strategy.EPOCH, Strategy.STEPS),
    "set of enums": ({Strategy.EPOCH, Strategy.NEVER}, {Strategy.STEPS, Strategy.NEVER}),
    "enum as a key": ({Strategy.EPOCH: 1}, {Strategy.STEPS: 1}),
    "configuration": (Node({"model": {"rate": 1}}), Node({"model": {"rate": 2}})),
    "dataclass": (Arguments(1), Arguments(2)),
    "slots": (Slotted(1), Slotted(2)),
    "class": (torch.nn.Tanh(), torch.nn.Sigmoid()),
    "function": (torch.nn.functional.relu, torch.nn.functional.silu),
    "list subclass": (Steps([1]), Steps([2])),
    "dict subclass": (Table(a=1), Table(a=2)),
    "tensor subclass": (scaled(1), scaled(2)),
    "sparse": (torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse()),
    "quantized": (quantized(0.5), quantized(0.25)),
    "conjugate": (torch.tensor([1j]), torch.tensor([1j]).conj()),
    "meta shape": (torch.empty(2, device="meta"), torch.empty(3, device="meta")),
    "meta and real": (torch.empty(2, device="meta"), torch.zeros(2)),
    "records": (np.zeros(2, RECORD), np.ones(2, RECORD)),
    "objects": (np.array([[1, None]]), np.array([[1], [None]])),
    "mask": (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
}
SAVERS = {
    "torch": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "pickle": lambda state, path: path.write_bytes(pickle.dumps(state, 5)),
}


def differing(a, b, *ignore):
    outcome = compare(str(a), str(b), *[ignore] if ignore else [])
    names = [row.name for row in outcome.tensors if not row.is_same]
    assert outcome.verdict == ("diverges" if names else "reproducible"), outcome.reason
    return names


@pytest.mark.parametrize("kind", PLAIN | OBJECTS)
def test_values_that_differ_and_the_same_value_in_each_format(tmp_path, kind):
    for name, save in SAVERS.items():
        for side, value in zip("ab", (PLAIN | OBJECTS)[kind], strict=True):
            save({"weight": torch.ones(2), "x": value}, tmp_path / f"{name}-{side}")
    for name in SAVERS:
        names = differing(tmp_path / f"{name}-a", tmp_path / f"{name}-b")
        assert names and all(name.startswith("x") for name in names)
        assert not differing(tmp_path / "torch-b", tmp_path / f"{name}-b")


@pytest.mark.parametrize("kind", PLAIN)
def test_values_that_differ_in_our_own_checkpoints(tmp_path, kind):
    for side, value in zip("ab", PLAIN[kind], strict=True):
        samebits.save_checkpoint(tmp_path / side, {"weight": torch.ones(2), "x": value})
    names = differing(tmp_path / "a", tmp_path / "b")
    assert names and all(name.startswith("x") for name in names)
    torch.save({"weight": torch.ones(2), "x": PLAIN[kind][1]}, tmp_path / "b.pt")
    assert not differing(tmp_path / "b", tmp_path / "b.pt", "(generators)")


@pytest.mark.parametrize("kind", [kind for kind, (a, _) in (PLAIN | OBJECTS).items() if type(a) is np.ndarray])
def test_arrays_that_differ_in_numpys_own_files(tmp_path, kind):
    for side, array in zip("ab", (PLAIN | OBJECTS)[kind], strict=True):
        np.save(tmp_path / side, array)
        np.savez_compressed(tmp_path / side, array=array)
    assert differing(tmp_path / "a.npy", tmp_path / "b.npz")
    assert not differing(tmp_path / "b.npy", tmp_path / "b.npz")


@pytest.mark.parametrize("dtype", [np.dtype(np.longdouble), RECORD])
def test_padding_is_no_difference(tmp_path, dtype):
    for side, padding in (("a", 0), ("b", 255)):
        array = np.ones(3, dtype)
        if dtype.names or np.finfo(dtype).nmant == 63:
            array.view(np.uint8).reshape(3, -1)[:, 1 if dtype.names else 11] = padding
        torch.save({"x": array}, tmp_path / side)
    assert not differing(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("save", [lambda file, x: np.save(file, x), lambda file, x: pickle.dump(x, file)])
def test_a_second_value_in_one_file_counts(tmp_path, save):
    for side, last in (("a", 1), ("b", 2)):
        with open(tmp_path / side, "wb") as file:
            save(file, np.zeros(2))
            save(file, np.full(2, last))
    assert differing(tmp_path / "a", tmp_path / "b") == ["1"]


def test_views_are_read_as_pytorch_reads_them(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    tensors = {"slice": base[1:, ::2], "turned": base.t(), "wide": base[0, :1].expand(3), "one": base[2, 2]}
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.int8, torch.complex64]
    tensors |= {str(dtype): base.to(dtype)[1] for dtype in dtypes} | {"parameter": torch.nn.Parameter(base)}
    torch.save(tensors, tmp_path / "a")
    save_file({name: each.detach().contiguous().clone() for name, each in tensors.items()}, tmp_path / "b")
    assert not differing(tmp_path / "a", tmp_path / "b")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*SAVERS, "script"])
def test_a_whole_module_has_the_names_of_its_state_dict(tmp_path, kind):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    save = SAVERS.get(kind, lambda model, path: torch.jit.script(model).save(str(path)))
    for side in "abc":
        save(model, tmp_path / side)
        model[0].weight.data[0, 0] += side == "b"
    assert not differing(tmp_path / "a", tmp_path / "b")
    assert differing(tmp_path / "a", tmp_path / "c") == ["module.0.weight" if kind == "script" else "0.weight"]


def test_the_metadata_of_safetensors_counts(tmp_path):
    for side in "ab":
        save_file({"weight": torch.ones(2)}, tmp_path / side, {"alpha": side})
    assert differing(tmp_path / "a", tmp_path / "b") == ["(metadata).alpha"]


def test_json_is_compared_by_key(tmp_path):
    (tmp_path / "a").write_text('{"layers": 2, "head": {"drop": 0.1}}')
    (tmp_path / "same").write_text('{\r\n "head": {"drop": 1e-1},\r\n "layers": 2\r\n}', "utf-16")
    (tmp_path / "b").write_text('{"layers": 2, "head": {"drop": 0.2}}')
    (tmp_path / "other").write_text('{"depth": 2}')
    assert not differing(tmp_path / "a", tmp_path / "same")
    assert differing(tmp_path / "a", tmp_path / "b") == ["head.drop"]
    assert differing(tmp_path / "a", tmp_path / "other") == ["layers", "head.drop", "depth"]


@pytest.mark.parametrize("depth", [600, 100_000])
def test_json_that_is_nested_too_deeply_is_named(tmp_path, depth):
    for side in "12":
        (tmp_path / side).write_text("[" * depth + side + "]" * depth)
    with pytest.raises(SamebitsError, match="1: it is nested too deeply"):
        compare(str(tmp_path / "1"), str(tmp_path / "2"))
    assert not differing(tmp_path / "1", tmp_path / "1")
    for name in ("ours", "sound"):
        samebits.save_checkpoint(tmp_path / name, {"weight": torch.ones(2), "x": "deep"})
    [values] = (tmp_path / "ours").glob("*/values.json")
    values.write_text(values.read_text().replace(json.dumps("deep"), (tmp_path / "1").read_text()))
    with pytest.raises(SamebitsError, match="nested too deeply"):
        compare(str(tmp_path / "ours"), str(tmp_path / "sound"))


def test_a_secret_within_an_object_is_not_shown(tmp_path):
    for side in "ab":
        secret = f"hunter-{side}"
        state = {"config": Node({"api_key": secret}), "argv": ["--token", secret, 1], "password": (secret,)}
        torch.save(state, tmp_path / side)
    details = [row.detail for row in compare(str(tmp_path / "a"), str(tmp_path / "b")).tensors if not row.is_same]
    assert len(details) == 3 and "hunter" not in str(details)
