import pytest
import torch
from bits import restrided, transposed
from both import DEVICE, moved

from samebits import devices
from samebits.recording import device
from samebits.recording.device import digest_later, item_later, settled, streams
from samebits.recording.digest import digest_tensor

DTYPES = [
    torch.bool,
    torch.int8,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.bfloat16,
    torch.float32,
    torch.complex128,
]


def random_bytes(count):
    return torch.randint(256, (count,), dtype=torch.uint8)


def started(x):
    digest = digest_later(x)[1]
    assert callable(digest), "the tensor was copied to the host"
    return digest


def test_every_kind_of_length_has_the_cpus_digest():
    sizes = [*range(1, 18), 128, 129, 239, 240, 241, 255, 256, 257, 1023, 1024, 1025, 1088, 1089, 2048, 16385, 66561]
    tensors = list(map(random_bytes, sizes + torch.randint(241, 9000, (20,)).tolist()))
    digests = [started(moved(x)) for x in tensors]
    assert [each() for each in digests] == [digest_tensor(x)[1] for x in tensors]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_so_has_every_dtype_and_layout(dtype):
    data = random_bytes(37 * 19 * dtype.itemsize)
    x = (data % 2 if dtype is torch.bool else data).view(dtype).view(37, 19)
    for view in (lambda x: x, torch.t, torch.conj, lambda x: x[1:], lambda x: x[::3, 2:], lambda x: x[3, 5]):
        assert started(view(x.to(DEVICE)))() == digest_tensor(view(x))[1]


def test_and_what_is_empty_expanded_or_sparse():
    x = torch.randn(9, 33)
    for view in (lambda x: x[:0], lambda x: x[0].expand(5, -1), torch.Tensor.to_sparse, restrided, transposed):
        assert settled(digest_later(view(x.to(DEVICE)))[1]) == digest_tensor(view(x))[1]


def test_every_bit_and_position_counts():
    x = random_bytes(2100)
    variants = [x, x.roll(1), x.roll(64), x.roll(1024)]
    for place in (0, 7, 1023, 1024, 2035, 2036, 2099):
        for bit in (0, 7):
            variants.append(x.clone())
            variants[-1][place] ^= 1 << bit
    assert len({started(moved(each.view(torch.float8_e4m3fn)))() for each in variants}) == len(variants)


def test_it_is_of_the_moment_when_it_was_asked_for():
    x = torch.randn(500)
    there = moved(x)
    digest, item = started(there), item_later(there[7])
    there.zero_()
    assert (digest(), item()) == (digest_tensor(x)[1], x[7].item())


def test_full_buffers_lose_nothing(monkeypatch):
    monkeypatch.setattr(streams, "_SLOTS", 3)
    monkeypatch.setattr(streams, "_LEAST_WORDS", 8)
    monkeypatch.setattr(streams, "_MOST_WORDS", 32)
    streams._stream_of.cache_clear()
    tensors = list(map(random_bytes, (300, 2000, 5, 5, 5, 5, 9000, 3000, 3000, 3000, 20000, 400)))
    digests = [started(moved(x)) for x in tensors]
    streams._stream_of.cache_clear()
    assert [each() for each in reversed(digests)] == [digest_tensor(x)[1] for x in reversed(tensors)]


def test_a_kernel_that_fails_its_self_check_is_not_used(monkeypatch, capfd):
    launch, x = devices.launch, torch.randn(999)
    monkeypatch.setattr(
        devices,
        "launch",
        lambda kernel, at, programs, *rest, **options: launch(kernel, at, min(programs, 1), *rest, **options),
    )
    monkeypatch.setattr(device, "_works_on", device._works_on.__wrapped__)
    assert digest_later(moved(x))[1] == digest_tensor(x)[1]
    assert "the digest kernel is refused" in capfd.readouterr().err


def test_replicas_are_digested_on_the_device(launches):
    from samebits.training import replicas

    model = torch.nn.BatchNorm1d(300).to(DEVICE)
    found = replicas.digests(model)
    assert len(launches) >= len(found)
    assert found == {name: digest_tensor(x.cpu())[1] for name, x in model.state_dict().items()}
