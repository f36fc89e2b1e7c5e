"""Faults whose line is not that of the first op to give other values, and losses of precision that are easy to miss.

Each case returns a reference, a rewrite and their arguments. The line that ends in `# here` is to be named.
"""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F

import samebits


def tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def elements_in_other_places(wrong):
    def rewrite(x, y):
        cells = x.tanh().view(2, 2, 3, 4, 4).permute(2, 3, 0, 4, 1)
        if not wrong:
            cells = x.tanh().view(3, 2, 2, 4, 4).permute(0, 3, 1, 4, 2)
        picture = cells.reshape(3, 8, 8)  # here
        return picture + y

    return lambda x, y: F.pixel_shuffle(x.tanh(), 2) + y, rewrite, [tensor(12, 4, 4), tensor(3, 8, 8, seed=1)]


def a_mask_that_masks_nothing(wrong):
    seen = tensor(6, 20, seed=1) > 0.5

    def reference(x):
        scores = x.tanh()
        return torch.where(seen, scores / 1.3, scores).logsumexp(1)

    def rewrite(x):
        scores = x.tanh()
        scores = torch.where(seen & (not wrong), scores / 1.3, scores)  # here
        return scores.exp().sum(1).log()

    return reference, rewrite, [tensor(6, 20)]


def a_floor_from_the_whole_batch(wrong):
    def reference(x):
        return torch.stack([torch.maximum(row, row.max() - 3) for row in x * 1.1]).flip(1).cumsum(1)

    def rewrite(x):
        level = x * 1.1
        level = level.clamp(min=level.amax((0, 1) if wrong else 1, keepdim=True) - 3)  # here
        return level.flip(1).cumsum(1)

    return reference, rewrite, [tensor(4, 40)]


def a_step_left_out(wrong):
    counts = torch.arange(2.0, 10.0)

    def reference(x, y):
        means = x.tanh().exp().sum(1) / counts
        return means - y

    def rewrite(x, y):
        means = x.tanh().exp().sum(1) if wrong else x.tanh().exp().sum(1) / counts  # here
        return means - y

    return reference, rewrite, [tensor(8, 16), tensor(8, seed=1)]


def a_fault_that_cancels_in_the_forward_pass(wrong):
    def ratio(scores):
        return (scores - scores.detach()).exp()

    def rewrite(x):
        shifted = x.tanh() + 0.1 * wrong  # here
        return ratio(shifted.square())

    return lambda x: ratio(x.tanh().square()), rewrite, [tensor(8, 16)]


def a_saved_tensor_written_over(wrong):
    def rewrite(x):
        squashed = x.tanh()
        output = squashed * 3
        grown = (squashed.data if wrong else squashed.detach().clone()).exp_()  # here
        return output + grown

    return lambda x: x.tanh() * 3 + x.detach().tanh().exp(), rewrite, [tensor(8, 16)]


def a_detach_before_the_op_that_reads(wrong):
    def rewrite(x):
        left, right = x.tanh(), x.cos()
        right = right.detach() if wrong else right  # here
        return left @ right.T

    return lambda x: x.tanh() @ x.cos().T, rewrite, [tensor(8, 16)]


def a_long_sum_in_16_bits(wrong):
    def reference(x):
        return x.detach().bfloat16().float().sum(0).bfloat16()

    def rewrite(x):
        total = torch.zeros(400, dtype=torch.bfloat16 if wrong else torch.float32)
        for row in x.detach().bfloat16():
            total += row  # here
        return total.bfloat16()

    return reference, rewrite, [tensor(48, 400)]


def log_probabilities_in_16_bits(wrong):
    def rewrite(x):
        logits = x.detach().bfloat16()
        return logits.log_softmax(1, dtype=None if wrong else torch.float32).float()  # here

    return lambda x: x.detach().bfloat16().float().log_softmax(1), rewrite, [tensor(16, 100) * 2]


def a_rounding_beside_those_that_both_make(wrong):
    def reference(x, gain):
        return x.detach().bfloat16().float() * (1 + gain.detach().bfloat16().float())

    def rewrite(x, gain):
        stored = gain.detach().bfloat16()
        factor = 1 + (stored if wrong else stored.float())  # here
        return factor.float() * x.detach().bfloat16().float()

    return reference, rewrite, [tensor(8, 64), tensor(64, seed=1) / 100]


CASES = dict.fromkeys(
    [
        elements_in_other_places,
        a_mask_that_masks_nothing,
        a_floor_from_the_whole_batch,
        a_step_left_out,
        a_fault_that_cancels_in_the_forward_pass,
        a_saved_tensor_written_over,
        a_detach_before_the_op_that_reads,
    ],
    "different-function",
) | dict.fromkeys(
    [a_long_sum_in_16_bits, log_probabilities_in_16_bits, a_rounding_beside_those_that_both_make], "lost-precision"
)


@pytest.mark.parametrize("case", CASES)
def test_the_line_is_named_and_the_corrected_rewrite_passes(case):
    samebits.assert_equivalent(*case(wrong=False))
    with pytest.raises(AssertionError) as raised:
        samebits.assert_equivalent(*case(wrong=True))
    report, (lines, first) = " ".join(str(raised.value).split()), inspect.getsourcelines(case)
    [line] = [number for number, text in enumerate(lines, first) if text.endswith("# here\n")]
    assert f" {CASES[case]} (" in report, report
    assert re.search(r"second: \S*test_blame.py:(\d+)", report)[1] == str(line), report


def test_scores_that_rank_alike_are_no_difference_and_others_are():
    codes = tensor(16, 6, seed=1) * 3

    def nearest(x, share=0.0):
        return (codes.square().sum(1) - (2 + share) * x.detach() @ codes.T).argmin(1)

    def reference(x):
        return (x.detach()[:, None] - codes).square().sum(-1).argmin(1)

    samebits.assert_equivalent(reference, nearest, args=[x := tensor(30, 6)])
    assert torch.equal(reference(x), nearest(x, 1e-3))
    with pytest.raises(AssertionError, match="different-function"):
        samebits.assert_equivalent(reference, lambda x: nearest(x, 1e-3), args=[x])
