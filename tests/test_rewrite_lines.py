"""Which line of a rewrite is named, where the first op without a partner is not the one at fault.

Each rewrite takes `wrong`, and without it passes. The line that is to be named ends in a comment.
"""

import functools
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from test_equivalent import report_of, tensor

import samebits

X, W = tensor(8, 16), tensor(16, 16, seed=1) / 4
IDS = tensor(8, 16, seed=2).argsort(1)[:, :3]


def two_terms(x):
    return (x.tanh() * x.sin()).sum() + x.cos().exp().log1p().sqrt().sum()


def two_terms_in_halves(x, wrong):
    total = 0
    for half in x.chunk(2):
        product = half.tanh() * (half.tanh() if wrong else half.sin())  # here
        other = half.cos().exp().log1p().sqrt().sum()
        total = total + torch.lerp(other, product.sum(), 0.5) * 2
    return total


def penalised(x):
    seen = x.gather(1, IDS)
    return x.scatter(1, IDS, torch.where(seen < 0, seen * 1.3, seen / 1.3)).logsumexp(1)


def penalised_by_table(x, wrong):
    used = torch.zeros(8, 16, dtype=torch.bool).scatter_(1, IDS, True)
    x = torch.where(used, x / 1.3 if wrong else torch.where(x < 0, x * 1.3, x / 1.3), x)  # here
    return x.logsumexp(1)


def last_rows(x):
    return torch.stack([(rows @ W).tanh()[-1] @ W[0] for rows in x.chunk(2)])


def last_rows_picked_first(x, wrong):
    rows = x.view(2, 4, 16)[torch.arange(2), torch.tensor([3, 3 - wrong])]  # here
    hidden = (rows @ W).tanh()
    return hidden @ W[0]


def mixed_windows(x):
    for shift in (0, 1):
        window = (torch.arange(8) - shift) % 8 // 4
        scores = (x @ W @ x.T).masked_fill(window[:, None] != window, -torch.inf)
        x = scores.softmax(1) @ x
    return x


def mixed_rolled_windows(x, wrong):
    for shift in (0, 1):
        rolled = x.roll(-shift * (1 + wrong), 0).view(2, 4, 16)  # here
        queries = rolled @ W
        x = ((queries @ rolled.mT).softmax(2) @ rolled).view(8, 16).roll(shift, 0)
    return x


def unshuffled(x):
    return (F.pixel_unshuffle(x.tanh().view(4, 4, 8), 2).flatten(1).T @ W).sin()


def unshuffled_by_hand(x, wrong):
    tiles = x.tanh().view(4, 2, 2, 4, 2)
    rows = (tiles.permute(1, 3, 2, 4, 0) if wrong else tiles.permute(1, 3, 0, 2, 4)).reshape(8, 16)  # here
    return (rows @ W).sin()


def _unit(matrix):
    return matrix / matrix.norm()


def momentum(x):
    velocity, weights = 0, 0
    for gradient in (x.sin(), x.cos()):
        velocity = 0.9 * velocity + gradient
        weights = weights - _unit(velocity)
    return weights


def momentum_again(x, wrong):
    velocity, weights = 0, 0
    for gradient in (x.sin(), x.cos()):
        velocity = gradient + velocity * 0.9
        weights = weights - _unit(gradient if wrong else velocity)  # here
    return weights


def clipped(x):
    weight = torch.nn.Parameter(W.clone())
    (x.detach() @ weight).tanh().square().mean().backward()
    with torch.no_grad():
        return weight.sub_(weight.grad * (0.01 / weight.grad.norm()).clamp(max=1.0)).detach()


def clipped_under_a_loss_scale(x, wrong):
    weight = torch.nn.Parameter(W.clone())
    ((x.detach() @ weight).tanh().square().mean() * 1024).backward()
    with torch.no_grad():
        shrink = (0.01 / (weight.grad.norm() / (1 if wrong else 1024))).clamp(max=1.0)  # here
        return weight.sub_(weight.grad * (shrink / 1024)).detach()


def quantised(x):
    rounded = (x.detach() * 4).round()
    return ((rounded.clamp(-4, 4) / 4 + (x - x.detach()) * (rounded.abs() <= 4)) @ W).tanh()


class quantised_by_a_function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, wrong):
        ctx.rounded, ctx.most = (x * 4).round(), 4 - wrong
        return ctx.rounded.clamp(-4, 4) / 4

    @staticmethod
    def backward(ctx, upstream):
        return torch.where(ctx.rounded.abs() <= ctx.most, upstream, 0), None  # here


def padded_codes(x):
    codes, taps = (x.detach() * 16).round()[:, :8], (W * 16).round()
    return (F.pad(codes, (0, 0, 1, 0)).unfold(0, 2, 1).flatten(1) @ taps * 0.003).tanh()


def padded_integer_codes(x, wrong):
    codes, taps = (x.detach() * 16).round()[:, :8].int() + 20, (W * 16).round().int()
    offset, filling = 20 * taps.sum(0, dtype=torch.int32), 0 if wrong else 20
    total = F.pad(codes, (0, 0, 1, 0), value=filling).unfold(0, 2, 1).flatten(1) @ taps - offset  # here
    return (total * 0.003).tanh()


def log_probabilities(x):
    return (x.detach().bfloat16() @ W.repeat(1, 12).bfloat16()).float().log_softmax(1)[:, :8]


def log_probabilities_by_parts(x, wrong):
    logits = x.detach().bfloat16() @ W.repeat(1, 12).bfloat16()
    total = logits.float().logsumexp(1, keepdim=True)
    saved = total.to(torch.bfloat16 if wrong else torch.float32)  # here
    return logits[:, :8].float() - saved.float()


def next_tokens(x):
    return F.cross_entropy(x[:-1], IDS[1:, 0], reduction="sum")


def next_tokens_in_shards(x, wrong):
    labels = IDS[:, 0].contiguous()
    wanted = [F.pad(each[1:], (0, 1), value=-100) for each in labels.chunk(1 + wrong)]  # here
    pieces = zip(x.chunk(2), torch.cat(wanted).chunk(2), strict=True)
    return sum(F.cross_entropy(*piece, reduction="sum") for piece in pieces)


def _summed(ranks):
    return ranks.sum(0).expand_as(ranks)


def one_rank(x):
    return (x @ W).tanh().sin() * 3


def two_ranks(x, wrong):
    hidden = _summed(torch.bmm(torch.stack(x.chunk(2, 1)), W.view(2, 8, 16))).tanh()
    hidden = hidden.sin()
    hidden = _summed(hidden) if wrong else hidden  # here
    return hidden[0] * 3


def errors(x):
    misses = (x @ W[0]).tanh() - x[:, 0]
    return torch.maximum(misses.square(), misses.abs()).mean()


def errors_against_a_column(x, wrong):
    guesses = (x @ W[0]).tanh()
    misses = guesses - (x[:, :1] if wrong else x[:, 0])  # here
    squares, sizes = misses.square(), misses.abs()
    return torch.where(squares > sizes, squares, sizes).mean()


def filtered(x):
    return F.conv1d(F.pad(x.T, (1, 0))[None], W.view(8, 16, 2))[0].T.tanh()


def filtered_in_packets(x, wrong):
    packets = []
    for start in (0, 4):
        first = start if wrong else max(start - 1, 0)
        frames = F.pad(x[first : start + 4], (0, 0, 1 + first - start, 0))  # here
        packets.append(F.linear(frames.unfold(0, 2, 1).flatten(1), W.view(8, 32)).tanh())
    return torch.cat(packets)


def steepness(x):
    scores = (x @ W).tanh().sum()
    (slope,) = torch.autograd.grad(scores, x, create_graph=True)
    return slope.square() + x.sin()


def steepness_again(x, wrong):
    scores = torch.tanh(torch.mm(x, W)).sum()
    (slope,) = torch.autograd.grad(scores, x, create_graph=not wrong)  # here
    return x.sin() + slope * slope


def banded(x):
    allowed = torch.ones(8, 8, dtype=torch.bool).tril().triu(-2)
    return F.scaled_dot_product_attention(x @ W, x, x, attn_mask=allowed)


def banded_in_tiles(x, wrong):
    tiles = []
    for start in (0, 4):
        lag = torch.arange(start, start + 4)[:, None] - torch.arange(start + 4)
        hidden = (lag < 0) | (lag > 2 + wrong)  # here
        scores = x[start : start + 4] @ W @ x[: start + 4].T / 4
        tiles.append(scores.masked_fill(hidden, -torch.inf).softmax(1) @ x[: start + 4])
    return torch.cat(tiles)


def banded_by_attention(x, wrong):
    behind = torch.arange(8)[:, None] - torch.arange(8)
    seen = (behind >= 0) & (behind < 3 + wrong)  # here
    return F.scaled_dot_product_attention(x @ W, x, x, attn_mask=seen)


def positioned(x):
    return (x.tanh().sin() + W[torch.arange(8)]).exp()


def positioned_in_pieces(x, wrong):
    pieces = []
    for start in (0, 4):
        rows = W[torch.arange(4) + (0 if wrong else start)]  # here
        pieces.append((x[start : start + 4].tanh().sin() + rows).exp())
    return torch.cat(pieces)


def focal(x):
    hit = (W[:8] > 0.2).float()
    return ((0.25 * hit + 0.75 * (1 - hit)) * x.sigmoid().square() * F.softplus(x)).sum()


def focal_weighted_last(x, wrong):
    cost = x.sigmoid().square() * F.softplus(x)
    cost = cost * (0.25 if wrong else torch.where(W[:8] > 0.2, 0.25, 0.75))  # here
    return cost.sum()


def saturated(x):
    return (torch.fake_quantize_per_tensor_affine((x @ W).relu(), 0.125, 0, 0, 7) @ W).tanh()


class SaturatedByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, wrong):
        level = (x * 8).round()
        ctx.level = level.clamp(0, 7) if wrong else level
        return level.clamp(0, 7) / 8

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.level <= 7), None  # here


def _saturated_by_hand(x, wrong):
    return (SaturatedByHand.apply((x @ W).relu(), wrong) @ W).tanh()


def adapted(x):
    return (x @ W + x @ W[:, :4] @ W[4:8] * 2).tanh()


def adapted_by_merging(x, wrong):
    up = W[4:8].T.contiguous()
    change = W[:, :4] @ up.T
    change = change * (0.5 if wrong else 2)  # here
    return (x @ (W + change)).tanh()


def spectrum(x):
    return torch.fft.rfft(x.view(4, 32) * torch.hann_window(32)).abs().square()


def spectrum_by_a_product(x, wrong):
    phase = torch.outer(torch.arange(17), torch.arange(32)) * (torch.pi / 16)
    window = 0.5 - 0.5 * (torch.arange(32) * (2 * torch.pi / (32 - wrong))).cos()  # here
    parts = x.view(4, 32) @ (torch.cat([phase.cos(), phase.sin()]) * window).T
    return parts.square().view(4, 2, 17).sum(1)


def returns(x):
    total, found = 0, []
    for t in reversed(range(16)):
        found.append(total := x[:, t].tanh() + 0.9 * (W[:8, t] < 0.3) * total)
    return torch.stack(found[::-1], 1)


def returns_by_a_product(x, wrong):
    ended = (W[:8] >= 0.3).long()
    episode = ended.cumsum(1) - (0 if wrong else ended)
    fade = (0.9 ** (torch.arange(16) - torch.arange(16)[:, None]).clamp(min=0)).triu()
    fade = fade * (episode[:, :, None] == episode[:, None])  # here
    return (fade @ x.tanh()[..., None])[..., 0]


def denoised(x):
    kept = (1 - torch.linspace(0.01, 0.1, 40)).cumprod(0)
    for now, then in ((39, 26), (26, 13), (13, 0)):
        x = (x / kept[now].sqrt() - (x @ W).tanh()) * kept[then].sqrt()
    return x


def denoised_by_a_plan(x, wrong):
    def signal(levels):
        picked = kept[levels]
        return picked.sqrt()

    kept, stops = (1 - torch.linspace(0.01, 0.1, 40)).cumprod(0), torch.tensor([39, 26, 13])
    now = signal(stops)
    then = signal(stops - (10 if wrong else 13))  # here
    for carry, blend in zip(then / now, then, strict=True):
        x = carry * x - blend * (x @ W).tanh()
    return x


def _inputs_of_a_scan(x):
    return (tensor(200, 8, seed=3).bfloat16() @ x.detach().bfloat16() @ W.bfloat16().repeat(1, 4)).float().abs()


def retained(x):
    decays = (0.995 ** (torch.arange(200)[:, None] - torch.arange(200)).clamp(min=0)).tril()
    return (decays @ _inputs_of_a_scan(x)).bfloat16().sum(1)


def retained_in_a_cache(x, wrong):
    cache, found = torch.zeros(64), []
    for row in _inputs_of_a_scan(x):
        found.append(0.995 * cache.float() + row)
        cache = found[-1].to(torch.bfloat16 if wrong else torch.float32)  # here
    return torch.stack(found).bfloat16().sum(1)


def on_edges(x):
    return ((x @ W @ x.T / 4).masked_fill(W[:8, :8] < 0, -torch.inf) + torch.eye(8)).softmax(1) @ x


def on_edges_by_hand(x, wrong):
    scores = (x @ W @ x.T / 4).masked_fill(W[:8, :8] < 0, -torch.inf) + torch.eye(8)
    shifted = scores - scores.max().detach()
    weights = shifted.exp()
    totals = weights.sum(0 if wrong else 1)  # here
    return weights / totals[:, None] @ x


def looked_up(x):
    return x[IDS[:, 0] % 3].tanh() @ x.T


class LookedUpByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, wrong):
        ctx.wrong = wrong
        return x[IDS[:, 0] % 3]

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros(8, 16).index_put_((IDS[:, 0] % 3,), grad, accumulate=not ctx.wrong), None  # here


def _looked_up_by_hand(x, wrong):
    return LookedUpByHand.apply(x, wrong).tanh() @ x.T


def distilled(x):
    own, taught = (x @ W).log_softmax(1), x.log_softmax(1)
    return F.kl_div(own, taught.exp(), reduction="sum") + F.cross_entropy(x @ W @ W @ W, IDS[:, 0], reduction="sum")


def distilled_in_halves(x, wrong):
    total = 0
    for half, labels in zip(x.chunk(2), IDS[:, 0].chunk(2), strict=True):
        own, taught = (half @ W).log_softmax(1), half.log_softmax(1)
        apart = (own.exp() * (own - taught) if wrong else taught.exp() * (taught - own)).sum()  # here
        total = total + apart + F.cross_entropy(half @ W @ W @ W, labels, reduction="sum")
    return total


def _through_function(x, wrong):
    return (quantised_by_a_function.apply(x, wrong) @ W).tanh()


CASES = {
    "a sum over a micro-batch has no partner, right or wrong": (two_terms, two_terms_in_halves),
    "a mask that only the rewrite needs": (penalised, penalised_by_table),
    "rows that are picked earlier": (last_rows, last_rows_picked_first),
    "a roll before ops that work row by row": (mixed_windows, mixed_rolled_windows),
    "a permutation before a product": (unshuffled, unshuffled_by_hand),
    "a function that is handed the wrong tensor": (momentum, momentum_again),
    "a function that is right where else it is called": (one_rank, two_ranks),
    "labels that are shifted in each shard": (next_tokens, next_tokens_in_shards),
    "a column that is broadcast against a row": (errors, errors_against_a_column),
    "padding in place of the frames before": (filtered, filtered_in_packets),
    "a gradient without create_graph": (steepness, steepness_again),
    "a mask that is made for each tile": (banded, banded_in_tiles),
    "a mask that is handed to attention": (banded, banded_by_attention),
    "a backward that drops repeated rows": (looked_up, _looked_up_by_hand, LookedUpByHand),
    "a cross entropy over a micro-batch has no partner": (distilled, distilled_in_halves),
    "positions that begin again": (positioned, positioned_in_pieces),
    "a loss scale": (clipped, clipped_under_a_loss_scale),
    "a backward that is written by hand": (quantised, _through_function, quantised_by_a_function),
    "integers that are scaled afterwards": (padded_codes, padded_integer_codes),
    "one constant for two kinds of elements": (focal, focal_weighted_last),
    "a mask in a backward that lets all through": (saturated, _saturated_by_hand, SaturatedByHand),
    "the scale of weights that are folded": (adapted, adapted_by_merging),
    "one of several tables that are worked out by hand": (spectrum, spectrum_by_a_product),
    "a mask on a table that only the rewrite needs": (returns, returns_by_a_product),
    "a function that is handed the wrong places in a table": (denoised, denoised_by_a_plan),
    "a softmax that is shifted by another maximum": (on_edges, on_edges_by_hand),
    "the state of a scan that is cached in 16 bits": (retained, retained_in_a_cache),
    "a log-sum-exp that is kept in 16 bits": (log_probabilities, log_probabilities_by_parts),
}


@pytest.mark.parametrize("case", CASES)
def test_the_line_is_named_and_its_fix_passes(case):
    reference, rewrite, marked = CASES[case][0], CASES[case][1], CASES[case][-1]
    samebits.assert_equivalent(reference, functools.partial(rewrite, wrong=False), args=[X])
    report = report_of(reference, functools.partial(rewrite, wrong=True), X)
    lines, first = inspect.getsourcelines(marked)
    [line] = [number for number, text in enumerate(lines, first) if text.endswith("# here\n")]
    assert ("lost-precision" if "16 bits" in case else "different-function") in report
    assert re.search(r"second: \S+:(\d+)", report)[1] == str(line), report
