"""Calls that together reach every Triton kernel, on odd shapes. Each is a function and the shapes of its inputs."""

import functools

import torch
import torch.nn.functional as F

from samebits.kernels import backend, relay
from samebits.kernels.lang.memory import canonical

SDPA = F.scaled_dot_product_attention


def counted(x, count, below):
    return torch.arange(count, device=x.device) * 7 % below


def _product_and_negation(a, b, number):
    return canonical(a * b * number.to(a.element)), -a


def in_one_loop(a, b):
    backend.fill(_product_and_negation, results := (torch.empty_like(a), torch.empty_like(a)), a, b, 0.3)
    return torch.stack(results)


def padding_mask(x):
    return torch.arange(x.shape[-2], device=x.device) >= 3


def classified(x, weight=None, **options):
    target = counted(x, x.numel() // x.shape[1], x.shape[1]).view(len(x), *x.shape[2:])
    return F.nll_loss(x, target, weight if weight is None else weight.detach().abs(), **options)


def fused_adam(p, grad):
    p = p.detach().clone()
    p.grad = grad.detach().contiguous()
    optimizer = torch.optim.AdamW([p], fused=True, amsgrad=True)
    optimizer.step(), optimizer.step()
    return p


#: Their gradients are compared too.
DIFFERENTIABLE = {
    "broadcast": (lambda a, b, c: torch.addcmul(a, b, c, value=0.3) / (1.5 + b * b), (5, 1, 37), (3, 1), (37,)),
    "activations": (lambda x: F.gelu(x) + F.silu(x) * F.softplus(x).tanh(), (3, 701)),
    "sum": (lambda x: x.sum(), (3, 2801)),
    "sums": (lambda x: x.sum((0, 2)) + x.mean((0, 2)) * x.amax((0, 2)), (5, 7, 33)),
    "moments": (lambda x: x.std(1) + x.norm(dim=1) + x.prod(1), (3, 19, 5)),
    "scans": (lambda x: x.cumsum(1) + x.cumprod(0) + x.logcumsumexp(1), (3, 19)),
    "softmax": (lambda x: x.softmax(-1), (19, 67)),
    "long log_softmax": (lambda x: x.log_softmax(0), (1301, 2)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (77,), w, b), (2, 5, 77), (77,), (77,)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (3, 5, 3, 7), (5,), (5,)),
    "group norm": (lambda x, w: F.group_norm(x, 2, w), (3, 6, 11), (6,)),
    "rms norm": (lambda x, w: F.rms_norm(x, (37,), w, 1e-6), (5, 37), (37,)),
    "nll": (lambda x: classified(x, ignore_index=2), (13, 5)),
    "weighted nll": (lambda x: classified(x, x[0, :, 0, 0], reduction="none"), (2, 5, 3, 3)),
    "embedding": (lambda w: F.embedding(counted(w, 31, 6), w), (9, 13)),
    "index_add": (lambda x, rows: x.index_add(1, counted(x, 23, 5), rows), (2, 6, 3), (2, 23, 3)),
    "scatter": (lambda x, rows: x.scatter(1, counted(x, 46, 5).view(2, 23), rows), (2, 6), (2, 23)),
    "resizing": (lambda x: F.interpolate(x, (5, 14), mode="bilinear"), (2, 3, 9, 7)),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1), (2, 3, 9, 7)),
    "dropout": (lambda x: F.dropout(x, 0.3), (7, 33)),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2), (2, 4, 7, 9), (6, 2, 3, 3), (6,)),
}

#: In 16 bits these add in float32, where PyTorch's kernels for the CPU round at every term.
POOLING = {
    "max pool": (lambda x: F.max_pool2d(x, 3, 1), (2, 3, 9, 7)),
    "padding": (lambda x: F.pad(x, (3, 2, 4, 1), "reflect"), (2, 3, 5, 7)),
}

#: In 16 bits these use the tensor cores.
PRODUCTS = {
    "linear": (F.linear, (67, 301), (19, 301), (19,)),
    "bmm": (torch.bmm, (2, 5, 33), (2, 33, 70)),
    "causal attention": (functools.partial(SDPA, is_causal=True, dropout_p=0.2), *[(1, 2, 9, 12)] * 3),
    "masked attention": (lambda q, k, v: SDPA(q, k, v, padding_mask(k)[None]), (2, 5, 12), (2, 11, 12), (2, 11, 7)),
    "biased attention": (SDPA, (2, 5, 12), (2, 11, 12), (2, 11, 7), (5, 11)),
}


def relayed(a, b):
    """As two ranks compute it, the second of which begins inside a chain."""
    sums = a.new_zeros(1, len(a), b.shape[1], dtype=torch.promote_types(a.dtype, torch.float32))
    sums = relay._advanced(sums, a[:, :300], b[:300], 0, 256, ends=False)
    return relay._advanced(sums, a[:, 300:], b[300:], 212, 256, ends=True)[0].to(a.dtype)


FORWARD = {
    "relayed product": (relayed, (5, 800), (800, 7)),
    "sampling": (lambda x: torch.randn_like(x) * torch.rand_like(x) + x.clone().exponential_(), (5, 33)),
    "integers": (lambda x: torch.randint(99, (9,), device=x.device) + torch.randperm(9, device=x.device), (1,)),
    "multinomial": (lambda x: x.abs().multinomial(7, True), (3, 19)),
    "ranges": (lambda x: torch.linspace(-1, 7, 33, dtype=x.dtype, device=x.device), (1,)),
    "ordering": (lambda x: x.round().topk(3).indices + x.round().median(1, keepdim=True).indices, (3, 19)),
    "compiled loop": (in_one_loop, (5, 33), (33,)),
    "rejection": (lambda x: torch.poisson(x.abs() * 9) + torch._standard_gamma(x.abs()).igamma(x.abs()), (9,)),
    "fourier": (lambda x: torch.fft.rfft(x).exp().abs(), (2, 34)),
    "fused optimizer": (fused_adam, (37,), (37,)),
}
CALLS = DIFFERENTIABLE | POOLING | PRODUCTS | FORWARD

UNARY = """
acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 lgamma log log10 log1p log2 reciprocal
rsqrt sigmoid sin sinc sinh sqrt tan tanh
""".split()  # noqa: SIM905
BINARY = "add atan2 div floor_divide fmax fmod hypot logaddexp maximum minimum mul pow remainder xlogy".split()  # noqa: SIM905


def inputs_of(shapes, dtype):
    return [torch.randn(shape, dtype=torch.float64).to(dtype) for shape in shapes]


def any_numbers(dtype, count):
    """Random bits, numbers of ordinary size, and the edges."""
    edges = torch.tensor([0.0, -0.0, 1, -1, 0.5, 2, -3, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    numbers = torch.cat([edges.repeat(10), bits, (torch.randn(count, dtype=torch.float64) * 3).to(dtype)])
    return numbers[torch.randperm(len(numbers))]
