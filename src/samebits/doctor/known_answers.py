"""Each portable kernel on fixed inputs, and the digests that numerics version 1 gives for them on any processor."""

from __future__ import annotations

import json
from collections.abc import Iterable
from importlib import resources

import torch
import torch.nn.functional as F
import xxhash
from torch.nn.grad import conv1d_weight


def committed() -> dict[str, str]:
    """The digests that every sound processor gives, by kernel and dtype."""
    return dict(json.loads(resources.files(__package__).joinpath("known_answers.json").read_bytes()))


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """Of their values as float64."""
    return xxhash.xxh3_64_hexdigest(b"".join(x.detach().double().numpy().tobytes() for x in tensors))


def computed() -> dict[str, str]:
    """Each kernel in each dtype, on inputs that depend on no other code. Call it within `portable()`."""
    import samebits.exact as exact

    found: dict[str, str] = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        torch.manual_seed(0)
        a, b, heads, image = (
            torch.randn(shape, dtype=dtype) for shape in ((9, 600), (21, 600), (3, 2, 40, 24), (2, 6, 9, 9))
        )
        unit, index = torch.rand(600, dtype=dtype), torch.arange(21) % 9
        anywhere = "exp expm1 tanh erf erfc sin cos tan atan sigmoid asinh cosh lgamma".split()  # noqa: SIM905
        results = {
            "sampling": [a, unit, F.dropout(unit), unit.multinomial(5), unit.clone().exponential_()],
            "matmul": [a @ b.T, F.linear(a[:1], b, unit[:21]), a.T[:, :3] @ b[:3], a[:2] @ b.T.contiguous()],
            "convolution": [
                F.conv2d(image, image[:, :, :3, :3], padding=1),
                F.conv_transpose2d(image[:, :2], image, stride=2),
            ],
            "attention": [F.scaled_dot_product_attention(heads[0], heads[1], heads[2], dropout_p=0.1, is_causal=True)],
            "softmax": [a.softmax(1), a.log_softmax(0), F.cross_entropy(b, index)],
            "norms": [
                F.layer_norm(a, (600,), unit),
                F.batch_norm(image, None, None, training=True),
                F.group_norm(image, 2),
            ],
            "reductions": [
                b.sum(),
                b.mean(0),
                b.std(1),
                b.norm(),
                b.cumsum(1),
                F.avg_pool2d(image, 2),
                a.index_add(0, index, b),
            ],
            "functions": [getattr(a * 5, name)() for name in anywhere]
            + [unit.log(), unit.sqrt(), unit.erfinv(), unit ** a[0]],
            "huge angles": [(a * 1e4 * 1e4 * 1e4).sin()],
            "activations": [F.gelu(a), F.gelu(a, approximate="tanh"), F.silu(a), F.softplus(a), a.lerp(unit, 0.3)],
            "conversions": [(b.double() / 3).to(each) for each in (torch.float16, torch.bfloat16, torch.float32)],
            "resizing": [F.interpolate(image, (5, 14), mode="bicubic", antialias=each) for each in (False, True)],
            "weight gradient": [conv1d_weight(b.view(6, 1, -1), (1, 1, 9), b.view(6, 1, -1), padding=4)],
            "exact": [exact.sum(b, 1), exact.dot(a[0], b[0])],
        }
        results |= _in_wide_dtypes(a, b, unit) if dtype.itemsize > 2 else {}
        found |= {f"{name} {dtype}": digest(tensors) for name, tensors in results.items()}
    return found


def _in_wide_dtypes(a: torch.Tensor, b: torch.Tensor, unit: torch.Tensor) -> dict[str, list[torch.Tensor]]:
    """The ops that PyTorch has for float32 and float64 alone."""
    square, shapes, linalg = a[:, :9], 30 * unit[:40] ** 3, torch.linalg
    z, labels = torch.complex(square, b[:9, :9]), torch.arange(12).view(3, 4) % 5 + 1
    scores = b[:, :18].view(21, 3, 6).clone().requires_grad_()
    with torch.enable_grad():
        loss = F.ctc_loss(scores.log_softmax(2), labels, torch.tensor([21, 9, 15]), torch.tensor([4, 2, 3]))
    gammas = torch.distributions.Gamma(shapes, 1).sample()
    results = {
        "fourier": [torch.fft.rfft(a[0]), torch.fft.irfft(z, 17), torch.fft.fft(a[0, :131])],
        "elimination": [linalg.solve(square, b[:9, :2]), z.inverse(), square.det(), linalg.qr(z)[0]],
        "spectra": [*linalg.svd(a[:5, :20]), *linalg.eigh(z), *linalg.eig(square), square.matrix_exp()],
        "complex": [z @ z, z / z.T, z.exp(), z.log(), z.sqrt(), z.tanh(), z.asin(), z.sum(0)],
        "ctc": [loss, *torch.autograd.grad(loss, scores)],
        "rejection": [
            gammas,
            torch.distributions.Dirichlet(shapes).sample(),
            torch.poisson(shapes),
            torch.binomial(shapes.ceil() * 9, unit[:40]),
        ],
        "special": [
            shapes.igamma(gammas),
            (a[0] * 20).i0(),
            torch.special.ndtri(unit),
            torch.special.legendre_polynomial_p(unit, 9),
        ],
    }
    return {name: [torch.view_as_real(x) if x.is_complex() else x for x in own] for name, own in results.items()}
