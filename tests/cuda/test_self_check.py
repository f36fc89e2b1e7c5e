import chained_dot
import pytest
import torch
from both import moved, needs_interpreter
from triton.runtime.interpreter import InterpreterBuilder

import samebits
from samebits import devices
from samebits.kernels.cuda import gemm, selfcheck, softmax


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    selfcheck.triton_version.cache_clear()
    yield
    selfcheck.triton_version.cache_clear()


def refused(kernel, why):
    return pytest.raises(samebits.NotPortableError, match=rf"{kernel} failed its self-check \({why}")


@needs_interpreter
def test_a_product_in_another_order_is_within_rounding_and_refused(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", chained_dot.UNORDERED)
    a, b = torch.randn(301, 67).t(), torch.randn(301, 38)[:, ::2]
    torch.testing.assert_close(gemm.product(a, b), a @ b, rtol=0, atol=1e-4)
    with samebits.portable(), refused("gemm.product", "its results are not the CPU's"):
        a @ b


def test_one_wrong_bit_is_refused_and_other_kernels_go_on(monkeypatch):
    forward, x = softmax.forward, moved(torch.randn(3, 5))

    def flawed(*args):
        result = forward(*args)
        result.view(torch.int32).view(-1)[-1] ^= 1
        return result

    monkeypatch.setattr(softmax, "forward", flawed)
    with samebits.portable():
        for _ in range(2):
            with refused("softmax.forward", "its results are not the CPU's"):
                x.softmax(1)
        assert x.exp().sum() > 0
    with samebits.portable(strict=False), pytest.warns(match="softmax.forward failed its self-check"):
        found = x.softmax(1)
    assert torch.equal(found, x.softmax(1))


def test_so_is_a_row_that_depends_on_its_batch(monkeypatch):
    product, x = gemm.product, moved(torch.randn(3, 3).bfloat16())

    def flawed(a, *args):
        result = product(a, *args)
        result.view(torch.int16).bitwise_xor_(int(len(a) == 1))
        return result

    monkeypatch.setattr(gemm, "product", flawed)
    with samebits.portable(), refused("gemm.product", "a row alone gives other bits"):
        x @ x


def test_and_a_kernel_that_cannot_run_or_an_old_device(monkeypatch):
    x = moved(torch.randn(3))
    monkeypatch.setattr(devices, "launch", lambda *_, **__: 1 / 0)
    with samebits.portable(), refused("elementwise.elementwise", "it could not run: ZeroDivisionError"):
        x.exp()
    monkeypatch.setattr(devices, "capability", lambda _: (7, 5))
    with samebits.portable(), refused("reduce.reduce", "it needs a compute capability of 8.0"):
        x.sum()


@pytest.mark.parametrize("draw", [torch.nn.functional.dropout, torch.randn_like, torch.rand_like])
def test_a_draw_in_a_cuda_graph_is_refused(draw, monkeypatch):
    x = moved(torch.ones(9))
    with samebits.portable():
        monkeypatch.setattr(devices, "is_capturing", lambda: True)
        with pytest.raises(samebits.NotPortableError, match="every replay"):
            draw(x)


def specialisation(argument):
    """As `native_specialize_impl` in Triton's python/src/specialize.cc, which triton/runtime/jit.py calls."""
    if isinstance(argument, tuple):
        return tuple(map(specialisation, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return (argument == 1, argument % 16 == 0) if type(argument) is int else argument


@pytest.fixture
def launched(monkeypatch):
    """The binaries of the matrix products, in the order of their launches."""
    launch, found = devices.launch, []

    def noted(kernel, device, programs, *arguments, **constants):
        if kernel is gemm._kernel:
            found.append(specialisation((*arguments[:9], *arguments[10:])))  # The length of a chain is left out.
        launch(kernel, device, programs, *arguments, **constants)

    monkeypatch.setattr(devices, "launch", noted)
    return found


def test_so_are_the_binaries_inside_attention_and_convolutions(launched, monkeypatch):
    fault_of, tried = selfcheck._fault_of, set()

    def noted(on_cpu, *rest):
        before = len(launched)
        fault = fault_of(on_cpu, *rest)
        tried.update(launched[before:])
        del launched[before:]
        return fault

    monkeypatch.setattr(selfcheck, "_fault_of", noted)
    x, weight = moved(torch.randn(1, 16, 16, 16).bfloat16()).requires_grad_(), moved(torch.randn(16, 4, 2, 2))
    with samebits.portable():
        torch.nn.functional.scaled_dot_product_attention(x[:, :1], x[:, 1:2], x[:, 2:3]).sum().backward()
        torch.nn.functional.conv2d(x[:, :4].float(), weight, stride=2).sum().backward()
    assert len(set(launched)) > 4
    assert set(launched) <= tried


def test_the_binary_that_runs_is_one_that_has_been_checked(launched):
    x, odd = moved(torch.randn(2, 32, 48)), moved(torch.randn(9, 21))
    pairs = [(x[0], x[1].T), (odd, odd.T), (x, x.mT), (x[0, :1], x[1].T), (x[0, :, 1:17], x[1, :16, :5])]
    pairs += [(x[0].T, x[1, :, :1]), (x[:1].expand(3, -1, -1), x[1:].mT.expand(3, -1, -1)), (odd[:, ::2], x[0, :11])]
    for a, b in pairs:
        with samebits.portable():
            (torch.mm if a.dim() == 2 else torch.bmm)(a, b)
        assert launched.pop() in launched
