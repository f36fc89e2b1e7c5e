"""Transforms, factorisations, complex numbers, CTC and the rarer functions: as accurate as stock, and invariant."""

import math

import pytest
import torch
import torch.nn.functional as F
from bits import check_op, same
from torch import fft, linalg
from torch.utils.flop_counter import FlopCounterMode

import samebits

TARGETS = torch.arange(6 * 7).view(6, 7) * 5 % 13 // 3 + 1
real = torch.view_as_real


def paired(x):
    return torch.complex(x[..., 0], x[..., 1])


def symmetric(x):
    return x + x.mT


def spread(x):
    """With eigenvalues and singular values that lie well apart."""
    return x / 4 + torch.arange(1, x.shape[-1] + 1).diag().to(x)[: x.shape[-2]]


def low_rank(u, s, vh):
    return u[..., :3] * s[..., None, :3] @ vh[..., :3, :]


def of_eigenvalues(values, vectors):
    return (vectors * values[..., None, :].sin() @ vectors.inverse()).real


#: The function, and the shapes of its inputs. The first dimension is a batch.
OPS = {
    "rfft": (lambda x: real(fft.rfft(x)), (6, 400)),
    "prime fft": (lambda x: real(fft.ifft(paired(x), norm="ortho")), (6, 2 * 131, 2)),
    "irfft2": (lambda x: fft.irfft2(paired(x), (19, 35)), (6, 19, 18, 2)),
    "stft": (lambda x: torch.stft(x, 64, window=x.new_ones(64), return_complex=True).abs(), (6, 500)),
    "solve": (lambda a, b: linalg.solve(spread(a).flip(-2), b), (6, 17, 17), (6, 17, 3)),
    "inverse": (lambda a: spread(a).flip(-1).inverse(), (6, 12, 12)),
    "determinants": (lambda a: torch.stack((spread(a).det(), spread(a).slogdet()[1] * 9), 1), (6, 5, 5)),
    "lu": (lambda a: linalg.lu(a)[2], (6, 9, 12)),
    "least squares": (lambda a, b: linalg.lstsq(a, b).solution, (6, 30, 7), (6, 30, 2)),
    "singular values": (linalg.svdvals, (6, 41, 23)),
    "svd": (lambda a: low_rank(*linalg.svd(spread(a), full_matrices=False)), (6, 9, 14)),
    "eigh": (lambda a: of_eigenvalues(*linalg.eigh(symmetric(spread(a)))), (6, 15, 15)),
    "eig": (lambda a: of_eigenvalues(*linalg.eig(a)), (6, 9, 9)),
    "matrix_exp": (linalg.matrix_exp, (6, 8, 8)),
    "complex product": (lambda a, b: real(paired(a) @ paired(b).mH), (6, 9, 150, 2), (6, 5, 150, 2)),
    "complex functions": (lambda a, b: real((paired(a).exp() / (paired(b) + 5)).sqrt().tanh()), *[(6, 99, 2)] * 2),
    "complex solve": (lambda a, b: real(linalg.solve(spread(paired(a)), paired(b))), (6, 7, 7, 2), (6, 7, 2, 2)),
    "ctc": (
        lambda x: F.ctc_loss(
            x.transpose(0, 1).log_softmax(2), TARGETS[: len(x)], *LENGTHS[:, : len(x)], reduction="none"
        ),
        (6, 40, 6),
    ),
    "bessel": (lambda x: torch.special.i0e(x * 20) + torch.special.i1(x), (6, 99)),
    "quantile": (lambda x: torch.special.ndtri((x * 3).sigmoid().clamp(max=0.9)), (6, 99)),
}
LENGTHS = torch.tensor([[40, 31, 40, 15, 22, 9], [7, 3, 0, 7, 1, 4]])


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.sweep)], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_accurate_and_invariant(name, dtype):
    function, *shapes = OPS[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    check_op(function, *inputs, wide_tolerance=1e-12)
    with samebits.portable():
        assert same(function(*(x[:1] for x in inputs)), function(*inputs)[:1])


def awkward_matrices(dtype):
    x = torch.randn(7, 7, dtype=dtype)
    return torch.stack(
        [x, x * 0, x * 1e-200, x * 1e200, torch.ones_like(x), x[:, :2] @ x[:2], torch.eye(7, dtype=dtype).roll(1, 0)]
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_factors_follow_the_conventions_and_give_the_matrix_back(portable, dtype):
    a = awkward_matrices(dtype)
    scale = a.abs().amax((1, 2), True).clamp(min=1e-300)

    def require(product, vectors, matrix=a):
        assert ((product - matrix) / scale).abs().max() < 1e-13
        assert (vectors.norm(dim=-2) - 1).abs().max() < 1e-13
        is_largest = vectors.abs() >= vectors.abs().amax(-2, True) - 1e-13
        assert (is_largest & ((vectors - vectors.abs()).abs() < 1e-13)).any(-2).all()

    for part in (a, a[:, :4], a[..., :4]):
        u, s, vh = linalg.svd(part)
        require(u[..., : s.shape[1]] * s[:, None] @ vh[:, : s.shape[1]], vh.mH, part)
        assert all((x.mH @ x - torch.eye(x.shape[1])).abs().max() < 1e-13 for x in (u, vh))
        assert (s.diff() <= 0).all()
    values, vectors = linalg.eigh(a + a.mH)
    require(vectors * values[:, None] @ vectors.mH, vectors, a + a.mH)
    assert (values.diff() >= 0).all()
    values, vectors = linalg.eig(a)
    require(vectors * values[:, None], vectors, a.to(vectors.dtype) @ vectors)
    assert (values.real.diff() <= 0).all()
    assert dtype.is_complex or torch.equal(values.imag.sort().values, (-values.imag).sort().values)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.zeros(2, 2).inverse(),
        lambda: linalg.solve(torch.ones(2, 2), torch.ones(2)),
        lambda: linalg.solve(torch.eye(2), torch.ones(3)),
        lambda: linalg.svd(torch.full((2, 2), math.nan)),
        lambda: linalg.eig(torch.ones(2, 3)),
        lambda: linalg.lu_solve(torch.eye(2), torch.tensor([1, 3], dtype=torch.int32), torch.eye(2)),
        lambda: F.ctc_loss(torch.zeros(3, 1, 4), torch.ones(1, 2).long(), [4], [2]),
        lambda: F.ctc_loss(torch.zeros(3, 1, 4), torch.ones(1, 2).long(), [3], [3]),
        lambda: torch.poisson(-torch.ones(2)),
    ],
)
def test_bad_arguments_raise_as_in_stock(call):
    with pytest.raises((RuntimeError, IndexError)):
        call()
    with samebits.portable(), pytest.raises((RuntimeError, IndexError)):
        call()


D = torch.distributions
COUNT = 20_000


def distributions():
    from scipy import stats

    for shape in (0.05, 1.0, 3.7, 900.0):
        yield D.Gamma(torch.tensor(shape, dtype=torch.float64), 2.0), stats.gamma(shape, scale=0.5)
    for shapes in ((0.2, 0.2), (5.0, 1.5)):
        yield D.Beta(*torch.tensor(shapes, dtype=torch.float64)), stats.beta(*shapes)
    for rate in (0.3, 9.9, 10.0, 4000.0):
        yield D.Poisson(rate), stats.poisson(rate)
    for count, chance in ((7, 0.4), (20, 0.5), (1000, 0.999), (5000, 0.8)):
        yield D.Binomial(count, torch.tensor(chance)), stats.binom(count, chance)


def test_samples_follow_their_distribution_whatever_stands_beside_them(portable):
    for ours, reference in distributions():
        torch.manual_seed(0)
        samples = ours.sample((COUNT,))
        torch.manual_seed(0)
        assert same(ours.sample((5,)), samples[:5])
        marks = torch.tensor(reference.ppf([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]))
        shares = (samples[:, None] <= marks).double().mean(0)
        assert (shares - torch.tensor(reference.cdf(marks))).abs().max() < 2 / math.sqrt(COUNT), ours


def test_samplers_end_on_any_parameters(portable):
    odd = torch.tensor([0, 1e-30, 1e30, math.inf, math.nan, -1])
    assert torch._standard_gamma(odd)[:4].tolist() == pytest.approx([2.0**-126, 2.0**-126, 1e30, math.inf])
    assert torch.poisson(odd[:4]).tolist() == pytest.approx([0, 0, 1e30, math.inf])
    assert torch.binomial(torch.full((4,), 9.0), torch.tensor([0, 1, -1, 2.0])).tolist() == [0, 9, 0, 9]
    assert torch.binomial(odd, odd.flip(0)).shape == torch._standard_gamma_grad(odd, odd).shape


def test_a_samples_gradient_is_that_of_its_quantile(portable):
    from scipy import stats

    def slope(quantile, a):
        return (quantile(a * (1 + 1e-6)) - quantile(a * (1 - 1e-6))) / (2e-6 * a)

    a, b = (x.flatten() for x in torch.meshgrid(*[torch.tensor([0.3, 1, 4.5, 300]).double()] * 2, indexing="ij"))
    levels = torch.rand(16).double().clamp(0.05, 0.95)
    for quantile, gradient in (
        (lambda a: torch.tensor(stats.gamma.ppf(levels, a)), lambda x: torch._standard_gamma_grad(a, x)),
        (lambda a: torch.tensor(stats.beta.ppf(levels, a, b)), lambda x: torch._dirichlet_grad(x, a, a + b) * (1 - x)),
    ):
        torch.testing.assert_close(gradient(quantile(a)), slope(quantile, a), rtol=1e-5, atol=1e-9)


def test_the_incomplete_gamma_function_at_every_scale(portable):
    from scipy import special

    a = torch.tensor([0, 1e-9, 0.4, 1, 30, 1e4, 1e7, 1e10, 1e30, math.inf, -1], dtype=torch.float64)[:, None]
    x = torch.cat([a + a.sqrt() * torch.tensor([-0.5, 0, 2]), torch.tensor([0, 0.1, 50, math.inf]).expand(11, -1)], 1)
    for ours, reference in ((torch.igamma, special.gammainc), (torch.igammac, special.gammaincc)):
        expected = torch.tensor(reference(a.numpy(), x.numpy()))
        torch.testing.assert_close(ours(a, x), expected, rtol=1e-6, atol=1e-15, equal_nan=True)


def test_matrices_of_low_rank_or_extreme_scale(portable):
    x = torch.randn(3, 3, dtype=torch.float64)
    for a in (torch.ones(40, 30), torch.randn(1, 32).expand(32, -1), torch.ones(20, 20) * 1j, x * 1e-165, x * 1e155):
        (q, r), (u, s, vh), scale = linalg.qr(a), linalg.svd(a, full_matrices=False), a.abs().max()
        for product in (q @ r, u * s @ vh, a @ (linalg.pinv(a) @ a)):
            torch.testing.assert_close(product / scale, a / scale)


def test_ctc_takes_lengths_without_dimensions_under_a_mode(portable):
    def gradient(*lengths):
        x = torch.linspace(-1, 1, 32).view(8, 4).requires_grad_()
        return torch.autograd.grad(F.ctc_loss(x.log_softmax(1), torch.tensor([1, 1, 2]), *lengths), x)

    with FlopCounterMode(display=False):
        found = gradient(torch.tensor(8), torch.tensor(3))
    assert same(found, gradient([8], [3]))
