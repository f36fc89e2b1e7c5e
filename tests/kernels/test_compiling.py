"""`torch.compile` gives the bits of eager portable mode, and really runs our programs while it does."""

import contextlib
import copy
import random

import programs
import pytest
import torch
import torch.nn.functional as F
from bits import run_python, same
from torch import nn
from torch.utils.checkpoint import checkpoint

import samebits

sweep = pytest.mark.sweep
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def calls(portable):
    """How many calls of graphs have run in each way."""
    torch.compiler.reset()
    from samebits.kernels import refusal
    from samebits.kernels.compiling import graphs

    refusal.say_once.cache_clear()
    graphs.calls.clear()
    return graphs.calls


def agree(program, calls, *, is_fused=True):
    """`program` takes what to wrap its functions in, and yields tensors."""
    found = []
    for wrap in (lambda function, **_: function, torch.compile):
        torch.manual_seed(0)
        found.append([None if x is None else x.detach().clone() for x in program(wrap)] + [torch.get_rng_state()])
    for number, (a, b) in enumerate(zip(*found, strict=True)):
        if a is not None and a.dtype is torch.bfloat16:  # PyTorch's casts give a NaN's sign by its position.
            a, b = (x.where(x == x, 7) for x in (a, b))
        assert a is b is None or (a.shape == b.shape and same(a, b)), f"result {number}"
    assert (calls["compiled"] > 0) == is_fused


def training(make, loss_of, steps=4):
    """`loss_of` takes the model that is to be called, and the number of the step."""

    def program(wrap):
        model = make()
        call, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), lr=0.01)
        for step in range(steps):
            optimizer.zero_grad()
            (loss := loss_of(call, step)).backward()
            yield from (loss, *(each.grad for each in model.parameters()))
            optimizer.step()
        yield from model.state_dict().values()

    return program


UNARY = [
    *(torch.neg, torch.abs, torch.tanh, torch.sigmoid, torch.relu, torch.log, torch.sin, F.gelu, F.silu, torch.clone),
    lambda x: x * 0.3 + 2,
    lambda x: 1 - x / 7,
    lambda x: x**2,
    lambda x: x.float().to(x.dtype),
    lambda x: x.to(torch.bfloat16).to(x.dtype),
    lambda x: x.half().double().exp().to(x.dtype),
    lambda x: x.clone().mul_(3).clamp_(-1, 2),
    lambda x: x.transpose(1, 2),
    lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    lambda x: x.reshape(-1, 12).sqrt().view(x.shape),
    lambda x: torch.cat((-x[..., 3:], x[..., :3]), -1),
    lambda x: F.pad(x[:, 1:], (0, 0, 1, 0), value=0.7),
    lambda x: x.mean(-1, keepdim=True).expand_as(x),
    lambda x: x[0].expand_as(x),
    lambda x: x.softmax(1),
    lambda x: F.layer_norm(x, (6,)),
    lambda x: F.dropout(x, 0.3),
    lambda x: x + torch.randn_like(x) * torch.randint(3, (6,)),
    lambda x: x.masked_fill(x > 0.5, -2.0),
    lambda x: x + torch.tensor(1.5).mul_(2),
    lambda x: x.detach() * x,
]


def partly_overwritten(a, b):
    result = a * 2
    before = result + b
    result[:, 2:4] += b[:, :2]
    return result * before


BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.matmul, partly_overwritten),
    lambda a, b: a.addcmul(a, b, value=0.3),
    lambda a, b: a.clone().addcdiv_(a, b, value=0.3).add_(b, alpha=0.7),
    lambda a, b: a.lerp(b, 0.2),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: a * b[0, 0],
    lambda a, b: F.scaled_dot_product_attention(a, b, b, dropout_p=0.2),
]


@DTYPES
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=sweep) for seed in range(4, 60))])
def test_random_graphs(calls, seed, dtype):
    chance = random.Random(seed)
    nodes = [
        (function, [chance.randrange(max(0, at - 2), at + 3) for _ in range(1 + (function in BINARY))])
        for at in range(14)
        for function in [chance.choice(chance.choice((UNARY, BINARY)))]
    ]

    def graph(*values):
        values = list(values)
        for function, places in nodes:
            values.append(function(*(values[place] for place in places)))
        return [each * 1 for each in values[-3:]]

    def program(wrap):
        function = wrap(graph)
        for _ in range(3):
            inputs = [torch.randn(5, 6, 6).to(dtype).requires_grad_() for _ in range(3)]
            outputs = [*function(*inputs), *(x * 0.1 for x in inputs)]  # These reach the inputs first.
            torch.autograd.backward(outputs, [torch.randn(5, 6, 6).to(dtype) for _ in outputs])
            yield from (*outputs, *(x.grad for x in inputs))

    agree(program, calls)


@DTYPES
@pytest.mark.parametrize("name", ["small_gpt", "small_cnn", pytest.param("encoder", marks=sweep), "llama"])
def test_models(calls, name, dtype):
    _, inputs, targets = programs.build(name)
    inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs[:, :20]

    def loss_of(model, step):
        return F.cross_entropy(
            model(inputs).flatten(0, -2), (targets[:, :20] if targets.dim() > 1 else targets).flatten()
        )

    agree(training(lambda: programs.build(name)[0].to(dtype), loss_of, 3), calls)


class Awkward(nn.Module):
    """A weight and an activation are used several times, on both sides of a graph break."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(7, 7), nn.BatchNorm1d(7)

    def forward(self, x):
        x = self.layer(x)
        y = self.layer(x.tanh()) * x
        torch._dynamo.graph_break()
        return F.dropout(self.norm(self.layer(x) * y + x.sin() + self.layer(y * x)))


def test_graph_breaks_and_changing_shapes(calls):
    agree(training(Awkward, lambda model, step: model(torch.randn(4 + step % 3, 7)).square().mean(), 14), calls)
    assert calls["compiled"] >= 8


@pytest.mark.parametrize("is_backward_inside", [False, pytest.param(True, marks=sweep)])
def test_calls_in_one_autocast_region_share_their_casts(calls, is_backward_inside):
    def program(wrap):
        model = nn.Sequential(nn.Linear(7, 9), nn.LayerNorm(9), nn.Linear(9, 7))
        call = wrap(model)
        for _ in range(4):
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.autocast("cpu", torch.bfloat16))
                loss = sum(call(torch.randn(5, 7)).sum() for _ in range(3))
                stack.close() if not is_backward_inside else None
                loss.backward()
            yield from (each.grad for each in model.parameters())

    agree(program, calls)


def test_backward_passes_of_every_kind(calls):
    def program(wrap):
        weight, norm = torch.randn(7, 7, requires_grad=True), nn.BatchNorm1d(7)
        function = wrap(lambda x: (norm(F.dropout(x @ weight)).tanh() @ weight, (x * x * weight[0]).sum()))
        for kind in ("scalar", "scalar", "both", "both", "matrix", "twice", "apart", "penalty", "matrix"):
            matrix, scalar = function(x := torch.randn(4, 7, requires_grad=True))
            loss = {"scalar": scalar, "matrix": matrix.sum()}.get(kind, matrix.square().sum() + scalar)
            if kind == "penalty":
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            if kind == "twice":
                loss.backward(retain_graph=True)
            if kind == "apart":
                scalar.backward()
                loss = matrix.sum()
            loss.backward()
            yield from (x.grad, weight.grad, norm.running_var, norm.num_batches_tracked)

    agree(program, calls)


@pytest.mark.parametrize("casts", [False, True])
def test_an_output_that_the_graph_uses_too_can_be_hooked(calls, casts):
    def program(wrap):
        first, second = nn.Linear(7, 7), nn.Linear(7, 7)

        @wrap
        def function(x):
            with torch.autocast("cpu", enabled=casts):
                hidden = first(x).tanh()
                return first(second(hidden) * x).square().sum(), hidden

        for _ in range(4):
            loss, hidden = function(torch.randn(4, 7))
            hidden.register_hook(lambda grad: grad * 0.1)
            yield from torch.autograd.grad(loss, [hidden, first.weight])

    agree(program, calls)
    assert calls["compiled"] == 6


def test_a_backward_pass_needs_no_more_than_eager_mode_does(calls):
    def program(wrap):
        first, second, buffer = nn.Linear(7, 7), nn.Linear(7, 7), torch.empty(4, 7)
        function = wrap(lambda x: (first(x * 2).tanh(), second(x * 3).sin()))
        for _ in range(3):
            for layer, result in zip((first, second), function(buffer.normal_()), strict=True):
                buffer.zero_()
                layer.bias.data.add_(1)
                result.sum().backward()
                torch.optim.SGD(layer.parameters()).step()
        yield from (first.weight, second.weight)

    agree(program, calls)


def test_a_late_second_derivative_is_never_taken_from_changed_inputs(calls):
    layer = nn.Linear(7, 7)
    function = torch.compile(lambda x: layer(x).tanh().sum())
    function(x := torch.randn(4, 7, requires_grad=True)).backward()
    result = function(x)
    layer.bias.data.add_(1)
    with pytest.raises(RuntimeError, match="has been modified"):
        torch.autograd.grad(result, x, create_graph=True)


def test_a_whole_step_with_its_optimizer(calls):
    def program(wrap):
        model = nn.Sequential(nn.Linear(7, 9), nn.GELU(), nn.Linear(9, 1))
        optimizers = torch.optim.Adam(model[0].parameters()), torch.optim.NAdam(model[2].parameters())

        @wrap
        def step(x):
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        for _ in range(4):
            step(torch.randn(5, 7))
        yield from model.parameters()

    agree(program, calls)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_that_are_written_to_or_lie_anywhere(calls, mode):
    weight = nn.Parameter(torch.randn(3))

    def append(cache, x, alias):
        before = alias * 2
        cache[1:].add_(x.exp())
        return (before + alias) * weight, cache[0]

    def program(wrap):
        with mode():
            function, cache, data = wrap(append), torch.zeros(4, 3), torch.randn(20, 3)
            for at in range(4):
                yield from (*function(cache, data[at : at + 3], cache[2:]), cache)

    agree(program, calls)


def test_what_is_saved_may_not_be_changed(calls):
    function = torch.compile(lambda x: (x * 2).exp()[1:])
    for _ in range(3):
        function(torch.ones(3, requires_grad=True)).sum().backward()
    with pytest.raises(RuntimeError, match="inplace operation"):
        function(torch.ones(3, requires_grad=True)).add_(1).sum().backward()
    assert calls["compiled"]


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].square() * 3


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).T.contiguous().T if x.sum() > 0 else x * 2


doubled.register_fake(torch.empty_like)
#: Each with whether its graph is compiled, and otherwise what is said.
UNUSUAL = {
    "a custom function": (lambda x, w: Cubed.apply(x @ w) + 1, None),
    "a custom op": (lambda x, w: (doubled(x) + 1) @ w, None),
    "complex numbers": (
        lambda x, w: torch.view_as_real(torch.view_as_complex((x @ w).view(3, 2, 2)).conj() * 1j),
        None,
    ),
    "a product": (lambda x, w: (x @ w).prod(1), "ProdBackward1"),
    "a write to a parameter": (lambda x, w: F.embedding((x > 0).long(), w, max_norm=0.5), "writes to a parameter"),
    "checkpointing": (lambda x, w: checkpoint(torch.mm, x, w, use_reentrant=False), "activation checkpointing"),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_graphs_are_compiled_or_say_why_not(calls, capsys, name):
    function, said = UNUSUAL[name]

    def program(wrap):
        call, weight = wrap(function), nn.Parameter(torch.randn(4, 4))
        for sign in (1, 1, -1, 1):
            (result := call(torch.randn(3, 4) + sign, weight)).square().sum().backward()
            yield from (result, weight.grad, weight)

    agree(program, calls, is_fused=said is None)
    assert said is None or said in capsys.readouterr().err


def test_a_wrong_program_is_never_used(calls, capsys, monkeypatch):
    from samebits.kernels.compiling import fusion

    monkeypatch.setattr(fusion, "rounded", lambda dtype, x: x)
    x = torch.randn(99).bfloat16()
    agree(lambda wrap: map(wrap(lambda x: (x * 1.01).sinh().tan() - x), [x] * 3), calls, is_fused=False)
    assert "other bits in a trial" in capsys.readouterr().err


def test_a_chain_of_ops_is_one_launch(calls, monkeypatch):
    from samebits.kernels.compiling import programs

    written, steps = programs.written, []
    monkeypatch.setattr(programs, "written", lambda own, *rest: steps.append(own) or written(own, *rest))
    function = torch.compile(lambda x, y: F.silu(x.float().view(-1, 4)).view(x.shape).mul(y[0]).neg().bfloat16())
    for _ in range(2):
        function(torch.randn(3, 8).half(), torch.randn(3, 8))
    [[loop]] = steps
    assert (len(loop.formula.links), len(loop.targets)) == (5, 1)


def test_exact_training(calls):
    data = [torch.randn(7) for _ in range(12)]

    def program(wrap):
        model = Awkward()
        call, parallel = wrap(model), samebits.DataParallel(model)
        for batch in samebits.DataLoader(data * 2, batch_size=6, micro_batch_size=3):
            yield parallel.backward(batch, lambda x: call(x).square().mean())
        yield from (*(each.grad for each in model.parameters()), *copy.deepcopy(model).buffers())

    agree(program, calls)


def test_the_context_chooses_the_back_end_and_refuses_inductors_code():
    program = """
import torch, samebits
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward
with samebits.portable():
    function = torch.compile(lambda x: x.exp() * 2, backend=backend, fullgraph=True)  # It imports the compiler.
    torch.compiler.set_stance("default")
    for _ in range(2):
        function(torch.ones(3))
    from samebits.kernels.compiling.graphs import calls
    assert not graphs and calls["compiled"] == 1
    from torch._inductor.output_code import CompiledFxGraph
    try:
        CompiledFxGraph.__call__(None, [])
    except samebits.NotPortableError:
        print("refused")
function(torch.ones(3))
assert graphs and calls["compiled"] == 1
"""
    assert run_python("-c", program).stdout == "refused\n"


@pytest.mark.parametrize(
    "function",
    [
        lambda y, w: (y.detach(), w.detach()),
        lambda y, w: (y.view(3).detach(), (y > 0).float().mean()),
        lambda y, w: (y.detach()[1:2], y.detach().float().cpu(), y),
        lambda y, w: (y.detach(), w * 2),
        lambda y, w: ((z := y.sin()).detach(), z),
        lambda y, w: (z := y.sin(), z.detach(), z.detach()[:1]),
    ],
)
def test_an_output_that_is_detached_passes_no_gradient_on(function, calls):
    def program(wrap):
        call = wrap(function)
        for _ in range(4):
            outputs = call(y := (w := torch.randn(3, requires_grad=True)) * 3, w)
            sum((y * each).sum() for each in outputs).backward()
            yield from (w.grad, torch.tensor([[each.requires_grad, each is y, each is w] for each in outputs]))

    agree(program, calls)
