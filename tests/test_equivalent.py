"""`samebits.assert_equivalent`, and through it the ops that the run in float64 has to follow."""

import copy
import math
import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import samebits

pytestmark = pytest.mark.filterwarnings("error::samebits.ReproducibilityWarning")


def tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def report_of(reference, rewrite, *args):
    with pytest.raises(AssertionError) as raised:
        samebits.assert_equivalent(reference, rewrite, args=args)
    return " ".join(str(raised.value).split())


def assert_blames(report, cause, marker):
    """The second side's line is the one line of this file that ends in `# marker`."""
    with open(__file__) as file:
        [line] = [number for number, text in enumerate(file, 1) if text.rstrip().endswith(f"# {marker}")]
    assert report.startswith("diverges") and f" {cause} (" in report, report
    assert re.search(r"first difference [^ ]+.*?test_equivalent.py:(\d+)", report)[1] == str(line), report


QKV = tensor(2, 3, 7, 8), tensor(2, 3, 7, 8, seed=1), tensor(2, 3, 7, 8, seed=2)


def fused_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention(scale=8**-0.5, diagonal=1):
    def attend(q, k, v):
        scores = q @ k.mT
        scores = scores * scale  # the scale
        future = torch.ones(7, 7, dtype=torch.bool).triu(diagonal)  # the mask
        scores = scores.masked_fill(future, -1e9)
        return scores.softmax(-1) @ v

    return attend


def test_written_out_attention_is_told_from_one_with_a_wrong_scale_or_mask():
    samebits.assert_equivalent(fused_attention, attention(), args=QKV)
    assert_blames(report := report_of(fused_attention, attention(scale=1 / 8), *QKV), "different-function", "the scale")
    assert "is 0.353553 times the first program's" in report
    assert_blames(report_of(fused_attention, attention(diagonal=2), *QKV), "different-function", "the mask")


def test_a_wrong_backward_is_found_though_the_outputs_are_the_same():
    def swish(slope):
        class Swish(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x.sigmoid()

            @staticmethod
            def backward(ctx, gradient):
                [x] = ctx.saved_tensors
                gate = x.sigmoid()
                return gradient * (gate + slope * x * gate * (1 - gate))  # the slope

        return Swish.apply

    samebits.assert_equivalent(F.silu, swish(1), args=[tensor(5, 9)])
    assert_blames(report := report_of(F.silu, swish(0.9), tensor(5, 9)), "different-function", "the slope")
    assert "backward" in report and "first result the gradient" in report


def test_a_difference_that_bfloat16_hides_is_found():
    x = tensor(16, 32).bfloat16()
    report = report_of(F.gelu, lambda x: F.gelu(x, approximate="tanh"), x)  # tanh
    assert_blames(report, "different-function", "tanh")


def test_an_epsilon_that_moves_the_output_by_millionths_is_found():
    x, weights = tensor(16, 32), tensor(32, 1, seed=1)

    def norm(eps):
        def run(x):
            centred = x - x.mean(-1, keepdim=True)
            spread = centred.square().mean(-1, keepdim=True) + eps  # epsilon
            return (centred / spread.sqrt() @ weights).tanh().mean()

        return run

    def reference(x):
        return (F.layer_norm(x, [32]) @ weights).tanh().mean()

    samebits.assert_equivalent(reference, norm(1e-5), args=[x])
    assert_blames(report_of(reference, norm(1e-6), x), "different-function", "epsilon")


def test_a_constant_in_float32_or_cut_short_is_rounding():
    def gelu(constant):
        return lambda x: 0.5 * x * (1 + torch.tanh(constant * (x + 0.044715 * x**3)))

    for constant in (torch.tensor(math.sqrt(2 / math.pi)), 0.79788456):
        samebits.assert_equivalent(nn.GELU("tanh"), gelu(constant), args=[tensor(16, 32)])
    assert "different-function" in report_of(nn.GELU("tanh"), gelu(0.7979), tensor(16, 32))


def test_the_small_values_that_one_side_picks_out_of_a_tensor_have_lost_no_precision():
    def scores(x):
        return ((x @ x.T).bfloat16() / 5).float()

    def by_hand(x):
        return -scores(x).log_softmax(1)[range(48), range(48)].mean()

    x = F.normalize(tensor(48, 64)) * 7.5
    samebits.assert_equivalent(lambda x: F.cross_entropy(scores(x), torch.arange(48)), by_hand, args=[x])


def test_cancellation_and_overflow_are_lost_precision():
    def variance(x):
        squares, mean = x.square().mean(-1), x.mean(-1)
        return squares - mean.square()  # cancels

    def softmax(x):
        powers = x.exp()  # overflows
        return powers / powers.sum(-1, keepdim=True)

    samebits.assert_equivalent(lambda x: x.var(-1, correction=0), variance, args=[tensor(40, 64)])
    report = report_of(lambda x: x.var(-1, correction=0), variance, tensor(40, 64) + 1000)
    assert_blames(report, "lost-precision", "cancels")
    assert_blames(report_of(lambda x: x.softmax(-1), softmax, tensor(8, 8) + 100), "lost-precision", "overflows")
    assert "the first program loses" in report_of(variance, lambda x: x.var(-1, correction=0), tensor(40, 64) + 1000)


def test_the_order_the_sign_and_a_nan_of_the_output_count():
    x = tensor(6, 6)
    assert "in another order" in report_of(lambda x: x * 2, lambda x: x.T * 2, x)
    assert "-1 times" in report_of(lambda x: x.exp(), lambda x: -x.exp(), x)
    assert "different-function" in report_of(lambda x: x.abs().log(), lambda x: x.log(), x)
    assert "different-function" in report_of(lambda x: x.sum(), lambda x: x.sum() * 0, x)
    assert "different-function" in report_of(lambda x: x.argmax(0), lambda x: x.argmax(1), x)
    assert "different-function" in report_of(lambda x: x * x, lambda x: x * x.detach(), x)


def test_one_wrong_element_among_a_million_is_found():
    def spoiled(x):
        y = x.tanh()
        return torch.cat([y[:-1], y[-1:] * 1.01])

    assert "different-function" in report_of(torch.tanh, spoiled, tensor(1 << 20))


def test_modules_with_other_weights_are_different_input():
    torch.manual_seed(0)
    first, second = nn.Linear(8, 4), nn.Linear(8, 4)
    assert "different-input" in report_of(first, second, tensor(3, 8))
    second.load_state_dict(first.state_dict())
    samebits.assert_equivalent(first, second, args=[tensor(3, 8)])
    assert first.weight.grad is None


def test_a_softmax_over_the_wrong_dimension_is_found_though_its_sums_hardly_move():
    def attend(x, dim):
        scores = (x @ x.T / 1000).masked_fill(torch.ones(8, 8).triu(1) > 0, -torch.inf)
        shares = scores.softmax(dim)
        return shares @ x

    report = report_of(lambda x: attend(x, 1), lambda x: attend(x, 0), tensor(8, 16))
    assert "first difference aten._softmax" in report and "rounding explains 2e-07" not in report, report


def test_a_missing_or_a_further_detach_is_found_on_its_line():
    def weighted(x, stops):
        share = (x * 2).sigmoid()
        with torch.set_grad_enabled(not stops):
            weight = share.cos()
        return weight * x.exp()

    for stops, side in ((True, "second"), (False, "first")):
        report = report_of(lambda x, s=stops: weighted(x, not s), lambda x, s=stops: weighted(x, s), tensor(8, 16))
        assert "aten.cos" in report and f"the {side} program passes no gradient" in report, report


def test_a_term_of_a_loss_that_is_averaged_by_itself_takes_no_blame():
    def reference(x):
        return (x.tanh().exp().sin() + x.cos()).mean()

    def rewrite(x):
        penalty = (x + 0.1).cos()  # the penalty
        return x.tanh().exp().sin().mean() + penalty.mean()

    assert_blames(report_of(reference, rewrite, tensor(8, 16)), "different-function", "the penalty")


def test_a_wrong_slice_is_found_on_its_line():
    def shifted(x, by):
        rows = x.tanh()[by : by + 4]
        return rows.exp()

    report = report_of(lambda x: shifted(x, 1), lambda x: shifted(x, 2), tensor(8, 16))
    assert "first difference aten.slice.Tensor" in report, report


def test_a_deep_copy_and_a_grad_scaler_keep_the_exact_values():
    def step(x, scale):
        weight = torch.nn.Parameter(copy.deepcopy((x.detach() * 3).bfloat16()).float())
        optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu", init_scale=scale)
        scaler.scale(weight.sin().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return weight.detach()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        samebits.assert_equivalent(lambda x: step(x, 8.0), lambda x: step(x, 3.0 * 8), args=[tensor(8, 16)])


def test_values_go_by_key_and_their_shapes_and_plain_numbers_count():
    x = tensor(8, 16)
    samebits.assert_equivalent(lambda x: {"a": x.sin(), "b": x.cos()}, lambda x: {"b": x.cos(), "a": x.sin()}, args=[x])
    assert report_of(lambda x: {"a": x.sin(), "b": x.cos()}, lambda x: {"b": x.sin(), "a": x.cos()}, x)
    assert "shapes [(8,)], and the rewrite of [(8, 1)]" in report_of(lambda x: x.sum(1), lambda x: x.sum(1, True), x)
    assert "the rewrite of []" in report_of(torch.sin, lambda x: None, x)
    assert "is 2 where the first program has 1" in report_of(lambda x: (x, 1.0), lambda x: (x, 2.0), x)
    assert report_of(lambda x: x.detach().numpy() * 2, lambda x: x.detach().numpy() * 3, x)


def test_buffers_count_and_a_write_to_an_argument_or_a_lost_gradient_is_said():
    x, layer = tensor(8, 16), torch.nn.Linear(16, 4)
    assert "'running_mean'" in report_of(torch.nn.BatchNorm1d(16), torch.nn.BatchNorm1d(16, momentum=0.9), x)
    with pytest.warns(samebits.ReproducibilityWarning, match="only the rewrite writes to its arguments"):
        samebits.assert_equivalent(torch.tanh, torch.tanh_, args=[x])
    with pytest.warns(samebits.ReproducibilityWarning, match="the gradient of weight: only the first program"):
        samebits.assert_equivalent(layer, lambda x: x @ layer.weight.detach().T + layer.bias, args=[x])


def test_other_random_draws_are_another_function():
    x = tensor(8, 16)
    samebits.assert_equivalent(lambda x: F.dropout(x * 2, 0.3), lambda x: F.dropout(x, 0.3) * 2, args=[x])
    report = report_of(lambda x: F.dropout(x, 0.3), lambda x: F.dropout(F.dropout(x, 0.3) * 0 + x, 0.3), x)
    assert "different-function" in report and "draw different random numbers" in report, report


def test_a_choice_that_rounding_flips_does_not_hide_what_follows():
    x = torch.tensor([[1.0, 2.0**-24, 2.0**-24], [1.0, 2.0**-24 * 1.5, 0.0]])
    table = tensor(2, 40)

    def route(order, scale=1.0):
        def run(x):
            a, b, c = (x[:, at] for at in order)
            return table[((a + b) + c).argmax()].sin() * scale  # after the choice

        return run

    assert not torch.equal(route([0, 1, 2])(x), route([2, 1, 0])(x))
    samebits.assert_equivalent(route([0, 1, 2]), route([2, 1, 0]), args=[x])
    assert_blames(report_of(route([0, 1, 2]), route([2, 1, 0], 1.001), x), "different-function", "after the choice")


def _lstm_by_cell(lstm):
    def run(x):
        h = c = x.new_zeros(x.shape[1], 6)
        outputs = []
        for row in x:
            i, f, g, o = (
                F.linear(row, lstm.weight_ih_l0, lstm.bias_ih_l0) + F.linear(h, lstm.weight_hh_l0, lstm.bias_hh_l0)
            ).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs)

    return run


def _rotated_as_complex(x):
    turns = torch.polar(torch.ones(4, 3), torch.arange(12).view(4, 3) / 7)
    return torch.view_as_real(torch.view_as_complex(x.view(5, 4, 3, 2)) * turns).flatten(2)


def _rotated(x):
    angles, a, b = torch.arange(12).view(4, 3) / 7, x[..., 0::2], x[..., 1::2]
    return torch.stack([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).flatten(2)


def _in_place(x):
    out = torch.empty(5, 4, 6)
    for at in range(4):
        out[:, at] = x[:, at].exp()
    return out.mul_(3).add_(x)


def _with_out(x):
    return torch.add(x.detach(), torch.exp(x.detach(), out=torch.empty(0)), alpha=3, out=torch.empty(5, 4, 6))


def _inferring(x):
    with torch.inference_mode():
        return F.linear(x.detach().to(torch.float32).reshape(4, 30), torch.eye(30)).softmax(-1)


def _statistics(x):
    mean, variance = torch.zeros(4), torch.ones(4)
    F.batch_norm(x, mean, variance, training=True)
    return mean + variance


@torch.library.custom_op("samebits_tests::cube", mutates_args=())
def _cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


torch.manual_seed(0)
_LSTM, _LINKS = nn.LSTM(6, 6), (tensor(5, 5) > 0) * tensor(5, 5, seed=1)
FORMS = {
    "lstm": (lambda x: _LSTM(x)[0], _lstm_by_cell(_LSTM)),
    "complex": (_rotated_as_complex, _rotated),
    "fft": (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 3), lambda x: x * 3),
    "sparse": (lambda x: _LINKS @ x.flatten(1), lambda x: torch.sparse.mm(_LINKS.to_sparse(), x.flatten(1))),
    "in place": (lambda x: x + 3 * x.exp(), _in_place),
    "out=": (lambda x: (x + 3 * x.exp()).detach(), _with_out),
    "inference mode": (lambda x: x.detach().view(4, 30).log_softmax(-1).exp(), _inferring),
    "statistics": (lambda x: (0.1 * x.mean((0, 2)) + 0.9 + 0.1 * x.var((0, 2))).detach(), _statistics),
    "custom op": (lambda x: x.detach() ** 3, lambda x: _cube(x.detach())),
    "vmap": (lambda x: x.mT @ x, torch.vmap(lambda x: torch.einsum("ij,ik->jk", x, x))),
    "item": (lambda x: x / x.norm().detach(), lambda x: x / math.sqrt(x.square().sum().item())),
    "tolist": (lambda x: x * x.sum().detach(), lambda x: x * sum(x.flatten().tolist())),
    "checkpoint": (lambda x: x.sin().cos(), lambda x: checkpoint(torch.cos, x.sin(), use_reentrant=False)),
    "integers": (lambda x: x * (torch.arange(6) / 7), lambda x: x * torch.arange(6) / 7),
    "float64": (lambda x: x.double().tanh().float(), lambda x: 2 * (2 * x).sigmoid() - 1),
    "sort": (lambda x: x.topk(2).values, lambda x: -(-x).sort().values[..., :2]),
    "pooling": (lambda x: F.max_pool1d(x, 2), lambda x: x.view(5, 4, 3, 2).amax(-1)),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_followed_closely_enough_to_see_a_millionth(form):
    reference, rewrite = FORMS[form]
    samebits.assert_equivalent(reference, rewrite, args=[tensor(5, 4, 6)])
    assert "different-function" in report_of(reference, lambda x: rewrite(x) * (1 + 3e-6), tensor(5, 4, 6))


def test_numpy_is_listed_and_a_fault_behind_it_is_still_found():
    def through_numpy(factor):
        return lambda x: torch.from_numpy(np.tanh((x * 1.1).numpy()) * factor) + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samebits.assert_equivalent(lambda x: (x * 1.1).tanh() + 1, through_numpy(1), args=[tensor(8, 8)])
    said = " ".join(str(each.message) for each in caught)
    assert "the second program computes in NumPy" in said and "did not observe the gradients" in said
    assert "diverges" in report_of(lambda x: (x * 1.1).tanh() + 1, through_numpy(1.01), tensor(8, 8))


def test_a_write_behind_the_dispatchers_back_is_seen():
    def spoiled(x):
        y = x.detach().exp()
        y.numpy()[...] *= 2
        return y + 1

    report = report_of(lambda x: x.detach().exp() + 1, spoiled, tensor(8, 8))
    assert "diverges" in report and "native code or NumPy" in report


def _broken_backend(graph, inputs):
    for node in graph.graph.nodes:
        if node.target == "sin":
            node.target = "tanh"
    graph.recompile()
    return graph


def test_compiled_code_that_strays_from_its_graph_is_the_compilers_fault():
    def function(x):
        return (x * 2).sin() + 1

    samebits.assert_equivalent(function, torch.compile(function, backend="aot_eager"), args=[tensor(8, 8)])
    report = report_of(function, torch.compile(function, backend=_broken_backend), tensor(8, 8))
    assert "the compiler is at fault" in report and "torch.compile region" in report


def test_a_compiled_backward_that_strays_is_found():
    def backend(graph, inputs):
        return lambda x: [each.detach() + 2 * (each - each.detach()) for each in graph(x)]

    report = report_of(torch.sin, torch.compile(lambda x: x.sin(), backend=backend), tensor(8, 8))
    assert "the compiler is at fault" in report and "compiled code's gradient" in report


def test_a_fault_inside_a_compiled_region_has_its_line():
    def function(x):
        y = (x * 2).sin()
        y = y.square() + 1e-3  # in the graph
        return y.log()

    report = report_of(lambda x: (x * 2).sin().square().log(), torch.compile(function, backend="eager"), tensor(8, 8))
    assert_blames(report, "different-function", "in the graph")
    assert "compiler" not in report


def test_bad_arguments_and_the_functions_own_errors():
    with pytest.raises(TypeError, match="takes a function, not its result"):
        samebits.assert_equivalent(torch.sin, tensor(2))
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        samebits.assert_equivalent(torch.sin, torch.sin, args=tensor(2))
    with pytest.raises(ZeroDivisionError):
        samebits.assert_equivalent(torch.sin, lambda x: 1 / 0, args=[tensor(2)])
    assert "inconclusive" in report_of(lambda: None, lambda: None)


def test_it_leaves_the_process_and_the_arguments_as_they_were():
    x, state, tolist = tensor(4, 4), torch.get_rng_state(), torch.Tensor.tolist
    samebits.assert_equivalent(lambda x, by: x.mul_(by), lambda x, by: x.div_(1 / by), args=[x], kwargs={"by": 3})
    assert torch.equal(x, tensor(4, 4)) and not x.requires_grad
    assert torch.equal(state, torch.get_rng_state()) and torch.Tensor.tolist == tolist
    assert torch.backends.mha.get_fastpath_enabled() and (x / 3).sum().item() == float(np.float32((x / 3).sum()))


def test_a_function_that_trains_in_16_bits_for_many_steps_is_run_to_its_end():
    """The runs that take rounded weights for exact need only the first steps, but nothing can stop a function."""

    def train(x, pieces):
        weight = nn.Parameter(tensor(16, 16, seed=1) / 4)
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for _ in range(12):
            optimizer.zero_grad()
            for rows in x.detach().chunk(pieces):
                ((rows.bfloat16() @ weight.bfloat16()).float().square().sum() / x.numel()).backward()
            optimizer.step()
        return weight.detach()

    samebits.assert_equivalent(lambda x: train(x, 1), lambda x: train(x, 2), args=[tensor(8, 16)])


def _summed(values, dtype):
    total = torch.zeros((), dtype=dtype)
    for each in values:
        total += each
    return total


IN_A_NARROW_TYPE = {
    "a number": lambda dtype: _summed(tensor(600).abs(), dtype).item() / 600,
    "a count": lambda dtype: _summed(tensor(600) > -1, dtype).float(),
    "indices": lambda dtype: tensor(1000)[torch.arange(900).to(dtype).long()],
    "a mask": lambda dtype: (
        tensor(512, 512) * (torch.arange(512, dtype=dtype) <= torch.arange(512, dtype=dtype)[:, None])
    ),
}


@pytest.mark.parametrize("case", IN_A_NARROW_TYPE)
def test_a_loss_of_precision_is_found_where_exact_values_are_handed_on(case):
    function = IN_A_NARROW_TYPE[case]
    samebits.assert_equivalent(lambda: function(torch.float32), lambda: function(torch.float64))
    assert "lost-precision" in report_of(lambda: function(torch.float32), lambda: function(torch.bfloat16))
