"""Digests see every bit and every position, and nothing of how a tensor is stored."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.analysis.magnitude import measure
from samebits.probe.results.contents import parts_of
from samebits.recording import digest as digest_module
from samebits.recording.digest import digest_array, digest_tensor, digest_tensors

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.complex64]
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def digest(tensor):
    return digest_tensor(tensor)[1]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    return (100 * torch.rand(shape, generator=generator)).to(draw(st.sampled_from(DTYPES)))


@quick
@given(tensors(), st.randoms())
def test_strides_do_not_matter(tensor, random):
    order = random.sample(range(tensor.dim()), tensor.dim())
    permuted = tensor.permute(order).contiguous().permute(np.argsort(order).tolist())
    padded = torch.stack([tensor, tensor], dim=-1)[..., 1]
    assert digest(permuted) == digest(padded) == digest(tensor)


@quick
@given(tensors(), st.integers(0, 10**6))
def test_every_bit_matters(tensor, bit):
    changed = tensor.clone()
    data = changed.view(-1).view(torch.uint8)
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    assert digest(changed) != digest(tensor)


def test_position_shape_dtype_and_the_sign_of_zero_matter():
    x = torch.tensor([0.0, 1.0, 2.0, 3.0])
    variants = [x, x.flip(0), x.view(2, 2), x.view(torch.int32), x * torch.tensor([-1, 1, 1, 1]), x[:0], x[0]]
    assert len({digest(variant) for variant in variants}) == len(variants)


def test_copying_in_chunks_gives_the_same_digest(monkeypatch):
    x = torch.randn(1, 30, 7).transpose(1, 2)
    whole = digest(x.contiguous())
    monkeypatch.setattr(digest_module, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(digest_module, "_spare_buffers", [])
    assert digest(x) == whole


def test_lazy_conjugates_and_arrays_digest_as_their_values():
    z = torch.randn(3, dtype=torch.complex64)
    assert digest(z.conj()) == digest(z.conj().resolve_conj()) != digest(z)
    x = torch.randn(3, 4)
    assert digest_array(x.numpy().T) == digest(x.T)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        lambda x: x.to(torch.float8_e4m3fn),
    ],
)
def test_other_layouts(convert):
    assert digest(convert(torch.eye(3))) == digest(convert(torch.eye(3))) != digest(convert(2 * torch.eye(3)))


def test_tensors_without_data_have_no_digest():
    freed = torch.ones(8)[2:]
    freed.untyped_storage().resize_(0)
    assert [digest_tensor(t) for t in (freed, torch.ones(2, device="meta"), torch.nn.UninitializedParameter())] == [
        None
    ] * 3


def test_containers_are_matched_by_key_and_may_hold_themselves():
    a, b = torch.zeros(1), torch.ones(1)
    loop = {"b": b, "a": [a]}
    loop["loop"] = loop
    assert sorted(parts_of(loop)) == sorted(parts_of({"a": [a], "b": b})) != sorted(parts_of({"a": [b], "b": a}))


def magnitude(tmp_path, a, b):
    kept = []
    for name, tensor in (("a", a), ("b", b)):
        (tmp_path / name).write_bytes(b"pad" + tensor.view(-1).view(torch.uint8).numpy().tobytes())
        kept.append([str(tmp_path / name), 3, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)])
    found = measure(*kept)
    return found and (found.differing, found.elements, found.max_ulp)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("start", [1.0, -3.5, 0.0])
def test_ulp_distance_counts_the_steps_of_nextafter(tmp_path, dtype, start):
    up = down = torch.full([1], start, dtype=dtype)
    for _ in range(3):
        up, down = up.nextafter(torch.full_like(up, 9)), down.nextafter(torch.full_like(up, -9))
    same = torch.ones(2, dtype=dtype)
    assert magnitude(tmp_path, torch.cat([up, same]), torch.cat([down, same])) == (1, 3, 6)


def test_what_has_no_ulp_distance(tmp_path):
    assert magnitude(tmp_path, torch.tensor([1, 2]), torch.tensor([1, 3])) == (1, 2, None)
    assert magnitude(tmp_path, torch.tensor([torch.nan]), torch.tensor([1.0])) == (1, 1, None)
    assert magnitude(tmp_path, torch.tensor([0.0]), torch.tensor([-0.0])) == (1, 1, 0)
    assert magnitude(tmp_path, torch.ones(2), torch.ones(3)) is None


def test_many_at_once_are_digested_as_each_alone():
    usual = [torch.randn(3, 2), torch.nn.Parameter(torch.ones(())), torch.arange(9)[2:]]
    (freed := torch.ones(3)).untyped_storage().resize_(0)
    odd = [torch.randn(3, 2).T, torch.randn(2, dtype=torch.cfloat).conj(), torch.ones(3)[1:1], torch.eye(2).to_sparse()]
    for tensors in ([], usual, *([*usual, each] for each in (*odd, freed, torch.ones(1, device="meta")))):
        assert list(digest_tensors(tensors)) == [digest_tensor(each) for each in tensors]
