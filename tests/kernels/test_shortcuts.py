"""The shortcuts for an LSTM, Adam and clipping give the bits of the separate ops, which run under any dispatch mode."""

import contextlib
import functools

import pytest
import torch
from bits import same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from samebits.kernels import adam, clipping
from samebits.kernels.cpu import recurrence
from samebits.kernels.ops import lstm


class OpByOp(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def agree(program, monkeypatch, module, name):
    """`name` is the function that shows that the shortcut was taken."""
    function, taken, found = getattr(module, name), [], []
    monkeypatch.setattr(module, name, lambda *args, **kwargs: taken.append(1) or function(*args, **kwargs))
    for mode in (OpByOp, contextlib.nullcontext):
        torch.manual_seed(0)
        with mode():
            found.append(program())
        assert bool(taken) == (mode is not OpByOp)
    assert same(*found)


def penalised(loss, x):
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


LOSSES = {
    "all results": lambda rnn, x, state: sum(each.sin().sum() for each in (lambda y, s: (y, *s))(*rnn(x, state))),
    "the outputs": lambda rnn, x, state: rnn(x)[0].mean(),
    "the last h": lambda rnn, x, state: rnn(x, state)[1][0].square().sum(),
    "the last c": lambda rnn, x, state: rnn(x, state)[1][1].relu().sum(),
    "called twice": lambda rnn, x, state: rnn(x * 2, rnn(x, state)[1])[0].square().sum(),
    "with decay": lambda rnn, x, state: rnn(x)[0].square().sum() + sum(p.square().sum() for p in rnn.parameters()),
    "a second derivative": lambda rnn, x, state: penalised(rnn(x, state)[0].square().sum(), x),
    "a third derivative": lambda rnn, x, state: penalised(penalised(rnn(x, state)[0].square().sum(), x), x),
}
LAYERS = {
    "plain": (3, {"hidden_size": 21}),
    "deep": (7, {"hidden_size": 5, "num_layers": 2, "dropout": 0.3, "bidirectional": True, "batch_first": True}),
    "wide": (45, {"hidden_size": 270, "bias": False}),
    "double": (1, {"hidden_size": 9, "dtype": torch.float64}),
}


def lstm_gradients(layer, loss):
    batch, options = LAYERS[layer]
    rnn = nn.LSTM(4, **options)
    made = functools.partial(torch.randn, dtype=options.get("dtype"), requires_grad=True)
    x = made((batch, 5, 4) if rnn.batch_first else (5, batch, 4))
    state = [made(rnn.num_layers * (1 + rnn.bidirectional), batch, rnn.hidden_size) for _ in range(2)]
    value = LOSSES[loss](rnn, x, tuple(state))
    return [value, *torch.autograd.grad(value, [x, *state, *rnn.parameters()], materialize_grads=True)]


@pytest.mark.parametrize(
    ("layer", "loss"), [*(("deep", loss) for loss in LOSSES), *((layer, "all results") for layer in LAYERS)]
)
def test_lstm(portable, monkeypatch, layer, loss):
    torch.set_num_threads(2)
    agree(lambda: lstm_gradients(layer, loss), monkeypatch, recurrence, "forward")


def test_a_long_sequence_is_cut_into_stretches(portable, monkeypatch):
    monkeypatch.setattr(lstm, "_MOST_BYTES", 2 * 4 * 21 * 21 * 4)
    agree(lambda: lstm_gradients("plain", "all results"), monkeypatch, recurrence, "to_weight")


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("AdamW", torch.float32, {}),
        ("AdamW", torch.bfloat16, {"amsgrad": True, "betas": (0.3, 0.9)}),
        ("Adam", torch.float64, {"weight_decay": 0.1, "maximize": True}),
        ("Adam", torch.float16, {"eps": 1e-3}),
    ],
)
def test_adam(portable, monkeypatch, kind, dtype, options):
    def program():
        weights = [nn.Parameter(x.to(dtype)) for x in (torch.randn(70, 9).T, torch.randn(()), torch.randn(0, 3))]
        optimizer = getattr(torch.optim, kind)(weights, lr=0.1, **options)
        for _ in range(3):
            for each in weights:
                each.grad = torch.randn(each.shape).to(dtype)
            saved = weights[0].square().sum()
            optimizer.step()
            with pytest.raises(RuntimeError, match="inplace operation"):
                saved.backward()
        return [*weights, *(x for state in optimizer.state.values() for x in state.values())]

    agree(program, monkeypatch, adam, "_in_one_pass")


def test_a_pytorch_whose_adam_differs_keeps_its_own(monkeypatch):
    import samebits
    from samebits import torch_internals

    def another(parameters, *lists, **options):
        parameters[0].fill_(3)

    monkeypatch.setattr(*torch_internals.adam_step(), another)
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with samebits.portable():
        torch.optim.Adam([weight]).step()
    assert weight.tolist() == [3, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_clipping(portable, monkeypatch, dtype):
    def program():
        weights = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in ((3, 5000), (), (4, 1, 3, 3), (7,), (2,))]
        found, extremes = [], [(0, 1), (1, 0), (1, 1e9), (torch.inf, 1), (torch.nan, 1)]
        for size, most in extremes + (-9 * torch.rand(40, 2)).exp().tolist():
            for each in weights[:-1]:
                each.grad = (torch.randn(each.shape) * size).to(dtype)
            found += [nn.utils.clip_grad_norm_(weights, most), *(each.grad for each in weights[:-1])]
        return found

    agree(program, monkeypatch, clipping, "elementwise")


def test_autograd_notices_clipping(portable):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    saved = (weight * weight.grad).sum()
    nn.utils.clip_grad_norm_(weight, 1.0)
    with pytest.raises(RuntimeError, match="inplace operation"):
        saved.backward()


def test_a_pytorch_whose_clipping_differs_keeps_its_own(monkeypatch):
    import samebits
    from samebits import torch_internals

    def another(parameters, *rest):
        parameters[0].grad.fill_(3)

    owner, _, name = torch_internals.clipping_halves()
    monkeypatch.setattr(owner, name, another)
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with samebits.portable():
        nn.utils.clip_grad_norm_([weight], 1.0)
    assert weight.grad.tolist() == [3, 3]


def test_weights_may_change_their_forms_between_steps(portable, monkeypatch):
    def program():
        weights = [nn.Parameter(torch.randn(shape)) for shape in ((6, 4), (5, 5), (3,))]
        optimizer, found = torch.optim.AdamW(weights), []
        for change in (torch.clone, lambda x: x.T.contiguous().T, lambda x: x[:2].clone(), torch.Tensor.double):
            weights[1].data = change(weights[1].data)
            optimizer.state[weights[1]] = {
                key: change(x) if x.dim() else x for key, x in optimizer.state[weights[1]].items()
            }
            for each in weights:
                each.grad = torch.randn_like(each)
            found += [nn.utils.clip_grad_norm_(weights, 1.0), nn.utils.clip_grad_norm_(weights * 2, 0.5)]
            optimizer.step()
        return [*found, *weights]

    agree(program, monkeypatch, adam, "_in_one_pass")
