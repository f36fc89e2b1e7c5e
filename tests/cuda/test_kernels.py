import importlib
import runpy
from pathlib import Path

import programs
import pytest
import torch
import torch.nn.functional as F
from bits import restrided, same, transposed
from both import DEVICE, check_same, moved, needs_interpreter, on_both, results
from calls import BINARY, CALLS, DIFFERENTIABLE, FORWARD, PRODUCTS, SDPA, UNARY, any_numbers, inputs_of
from simulation import on_the_cpu

import samebits
from samebits.runtime.pieces import Split, mark


def long(value):
    return pytest.param(value, marks=pytest.mark.sweep)


WIDE, NARROW = [torch.float32, long(torch.float64)], [torch.bfloat16, long(torch.float16)]
ALL = [torch.float32, *map(long, (torch.float64, torch.bfloat16, torch.float16))]


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_bits_are_the_cpus(name, dtype, launches):
    function, *shapes = CALLS[name]
    inputs = inputs_of(shapes, dtype)
    check_same(function, restrided(inputs[0]), *map(transposed, inputs[1:]), backward=name not in FORWARD)
    assert launches or name in ("integers", "ordering")


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", ["activations", "sums", "softmax", "layer norm", "embedding", "convolution"])
@pytest.mark.sweep
def test_so_are_those_in_16_bits_away_from_the_tensor_cores(name, dtype):
    function, *shapes = DIFFERENTIABLE[name]
    check_same(function, *inputs_of(shapes, dtype))


@pytest.mark.parametrize("dtype", ALL, ids=str)
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_functions_on_any_numbers(name, dtype):
    inputs = [any_numbers(dtype, 400) for _ in range(1 + (name in BINARY))]
    check_same(getattr(torch, name), *inputs, backward=False)


def test_a_compiled_graph_has_the_bits_of_the_cpus_eager_mode():
    def function(x, weight):
        return F.dropout(F.silu(x.bfloat16() * weight), 0.2).neg().float().softmax(-1) * x

    compiled, inputs = torch.compile(function), (torch.randn(5, 33), torch.randn(33))
    with samebits.portable():
        from samebits.kernels.compiling.graphs import calls

        with on_the_cpu():
            expected = results(function, inputs, True)
        for _ in range(3):
            assert same(results(compiled, list(map(moved, inputs)), True), expected)
    assert calls["compiled"] == 2


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (), (1, 1)])
def test_empty_and_single(shape):
    check_same(lambda x: x.exp().softmax(-1).cumsum(-1).sum(-1), torch.randn(shape))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_tensor_cores_are_within_rounding(name, dtype):
    function, *shapes = PRODUCTS[name]
    for found, expected in zip(*on_both(function, *inputs_of(shapes, dtype)), strict=True):
        allowed = 2 * torch.finfo(dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_on_the_tensor_cores_a_row_does_not_depend_on_its_batch(dtype):
    x, weight, heads = map(moved, inputs_of([(133, 301), (19, 301), (3, 2, 9, 12)], dtype))
    with samebits.portable():
        assert same(F.linear(x, weight)[130:131], F.linear(x[130:131], weight))
        assert same(SDPA(heads, heads, heads)[2:, :, -1:], SDPA(heads[2:, :, -1:], heads[2:], heads[2:]))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_in_16_bits_attention_does_not_depend_on_left_padding(dtype):
    """Values that cancel leave the order of the sum in the 16 bits of the result."""
    q, k, v, filling = inputs_of([(1, 5, 12), (1, 20, 12), (1, 20, 12), (1, 7, 12)], dtype)
    q, k, v, filling = map(moved, (q, k.repeat(1, 2, 1), torch.cat([v, -v], 1) * 1000, filling))
    mask = torch.arange(47, device=DEVICE)[None] >= 7
    with samebits.portable():
        assert same(SDPA(q, k, v), SDPA(q, torch.cat([filling, k], 1), torch.cat([filling, v], 1), mask))


def test_the_size_of_attentions_blocks_changes_nothing(monkeypatch):
    from samebits.kernels.cuda import attention

    monkeypatch.setattr(attention, "_MOST_SCORES", 1)
    monkeypatch.setattr(attention, "_QUERIES", 4)
    function, *shapes = PRODUCTS["causal attention"]
    check_same(function, *inputs_of(shapes, torch.float32))


def test_a_bad_class_is_an_error():
    with samebits.portable(), pytest.raises(IndexError, match="index 5 is out of bounds"):
        F.nll_loss(torch.zeros(2, 5, device=DEVICE), torch.tensor([1, 5], device=DEVICE))


def trained(name, device):
    model, *data = programs.build(name)
    losses = programs.train(model.to(device), *(each.to(device) for each in data), 1)
    return losses, [each.cpu() for each in model.state_dict().values()]


@pytest.mark.parametrize("name", ["small_gpt", long("small_cnn"), long("encoder")])
def test_a_training_step_gives_the_cpus_weights(name, launches):
    with samebits.portable():
        with on_the_cpu():
            expected, before = trained(name, "cpu"), list(programs.build(name)[0].state_dict().values())
        assert not launches
        found = trained(name, DEVICE)
    assert launches
    assert found[0] == expected[0]
    assert same(found[1], expected[1])
    assert not same(found[1][0], before[0])


@needs_interpreter
@pytest.mark.sweep
def test_the_benchmark_runs(monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    benchmark = runpy.run_path(str(folder / "gpu_speed.py"))
    assert benchmark["compare"]("cpu", sizes=(16,), turns=3, calls=1, width=8)
    assert "is the CPU's digest" in capsys.readouterr().out


def test_a_relayed_product_on_the_tensor_cores_is_within_rounding():
    function, *shapes = CALLS["relayed product"]
    [found], [expected] = on_both(function, *inputs_of(shapes, torch.bfloat16), backward=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-6 * expected.abs().max().item())


def test_a_shard_draws_the_numbers_of_its_place():
    def dropped(q):
        return torch.cat([F.dropout(q, 0.5), F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)], -1)

    def on_a_shard(q):
        mark(piece := q[:, 1:].clone(), Split(1, 1, 1, 2, 3))
        return dropped(piece)

    importlib.import_module("torch.distributed.tensor")
    q = torch.randn(2, 3, 5, 4)
    [found], _ = on_both(on_a_shard, q, backward=False)
    _, [whole] = on_both(dropped, q, backward=False)
    assert same(found, whole[:, 1:])
