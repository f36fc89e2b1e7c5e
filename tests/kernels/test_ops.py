"""Each kind of kernel, at sizes that reach its blocks, tails and threads."""

import pytest
import torch
import torch.nn.functional as F
from bits import check_op, same, with_gradients

import samebits

sweep = pytest.mark.sweep
INDEX = torch.arange(3000) * 7919 % 97
CLASSES = torch.arange(70) * 31 % 301
MASK = torch.arange(70 * 300).view(70, 300) * 7919 % 11 > 2

#: The function, and the shapes of its inputs. The first dimension of the first input is a batch, if it is 70.
OPS = {
    "linear": (F.linear, (70, 5, 600), (130, 600), (130,)),
    "one row": (F.linear, (1, 1801), (75, 1801), (75,)),
    "three rows": (torch.matmul, (3, 777), (777, 1100)),
    "batched": (torch.matmul, (3, 1, 50, 300), (2, 300, 37)),
    "vector": (torch.mv, (70, 900), (900,)),
    "scaled": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=3), (9, 1), (4, 9, 270), (4, 270, 33)),
    "einsum": (lambda a, b: torch.einsum("bij,jk->bik", a, b), (70, 3, 300), (300, 20)),
    "conv1d": (lambda *t: F.conv1d(*t, stride=3, padding=4, dilation=2), (70, 6, 50), (8, 6, 5), (8,)),
    "conv2d": (lambda *t: F.conv2d(*t, padding=1), (70, 32, 9, 13), (20, 32, 3, 3), (20,)),
    "grouped": (lambda *t: F.conv2d(*t, stride=(2, 3), padding=(0, 2), groups=2), (70, 8, 12, 17), (6, 4, 3, 2)),
    "depthwise": (lambda *t: F.conv2d(*t, padding=2, groups=8), (70, 8, 16, 16), (16, 1, 5, 5), (16,)),
    "conv3d": (lambda *t: F.conv3d(*t, stride=2), (4, 5, 7, 8, 9), (6, 5, 3, 1, 2), (6,)),
    "transposed": (lambda *t: F.conv_transpose2d(*t, None, 2, 1, 1, 2, 3), (70, 6, 5, 7), (6, 4, 3, 4)),
    "attention": (F.scaled_dot_product_attention, (70, 1, 30, 20), (70, 1, 50, 20), (70, 1, 50, 20)),
    "causal": (lambda *t: F.scaled_dot_product_attention(*t, is_causal=True), *[(1, 3, 300, 64)] * 3),
    "long attention": (F.scaled_dot_product_attention, (1, 1, 30, 32), *[(1, 1, 8000, 32)] * 2),
    "masked gqa": (
        lambda *t: F.scaled_dot_product_attention(*t, MASK, enable_gqa=True),
        (2, 6, 70, 16),
        *[(2, 2, 300, 16)] * 2,
    ),
    "learned bias": (F.scaled_dot_product_attention, (2, 3, 40, 8), (2, 3, 45, 8), (2, 3, 45, 12), (3, 40, 45)),
    "softmax": (lambda x: (4 * x).softmax(-1), (70, 1003)),
    "log_softmax": (lambda x: x.log_softmax(1), (70, 300, 3)),
    "cross_entropy": (lambda x: F.cross_entropy(x, CLASSES, ignore_index=31), (70, 301)),
    "layer_norm": (lambda x, *p: F.layer_norm(x + 3, (777,), *p), (70, 777), (777,), (777,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (777,), w, 1e-6), (70, 777), (777,)),
    "group_norm": (lambda x, *p: F.group_norm(x, 8, *p), (70, 40, 5, 7), (40,), (40,)),
    "batch_norm": (lambda x, *p: F.batch_norm(x, None, None, *p, True), (9, 40, 11, 13), (40,), (40,)),
    "batch_norm1d": (lambda x, *p: F.batch_norm(x, None, None, *p, True), (300, 130), (130,), (130,)),
    "long sum": (lambda x: x.sum(1), (70, 9001)),
    "column sum": (lambda x: x.sum(0), (9001, 300)),
    "mean": (lambda x: x.mean((0, 2)), (30, 50, 70)),
    "std": (lambda x: (x + 5).std(1), (70, 999)),
    "norm": (lambda x: x.norm(dim=1), (70, 999)),
    "amax": (lambda x: x.amax(1), (70, 999)),
    "cumsum": (lambda x: x.cumsum(1) + x.cumsum(2), (70, 200, 11)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), (70, 4, 14, 15)),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, (5, 4)), (70, 4, 14, 15)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 1), (70, 4, 14, 15)),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (70, 3, 9, 11)),
    "embedding": (lambda w: F.embedding(INDEX, w), (97, 45)),
    "index_add": (lambda x, s: x.index_add(0, INDEX, s), (97, 45), (3000, 45)),
    "scatter_add": (lambda x, s: x.scatter_add(1, INDEX.view(60, 50), s), (60, 97), (60, 50)),
    "index_put": (lambda x, s: x.index_put([INDEX], s, accumulate=True), (97, 45), (3000, 45)),
    "gelu": (lambda x: F.gelu(x) + F.gelu(x, approximate="tanh"), (70, 1001)),
    "gates": (lambda x: F.silu(x) * x.sigmoid() + x.tanh(), (70, 1001)),
    "multiply-add": (lambda a, b, c: a.addcmul(b, c, value=0.3).lerp(b, 0.1).add(c, alpha=3), *[(70, 1001)] * 3),
}
DTYPES = [
    torch.float32,
    torch.bfloat16,
    pytest.param(torch.float16, marks=sweep),
    pytest.param(torch.float64, marks=sweep),
]


def inputs_of(name, dtype):
    return [torch.randn(shape).to(dtype) for shape in OPS[name][1:]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_accurate_and_invariant(name, dtype):
    check_op(OPS[name][0], *inputs_of(name, dtype))


def rows_that_differ(name, dtype):
    inputs = inputs_of(name, dtype)
    whole = with_gradients(OPS[name][0], *inputs)[0]
    slices = [slice(0, 1), slice(69, 70), slice(3, 5), slice(10, 13), slice(20, 24), slice(30, 37), slice(5, 40)]
    return [
        rows
        for rows in slices
        if not same(OPS[name][0](*(x[rows] if len(x) == 70 else x for x in inputs)), whole[rows])
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [name for name in OPS if OPS[name][1][0] == 70 and name != "cross_entropy"])
def test_a_row_does_not_depend_on_its_batch(portable, name, dtype):
    assert not rows_that_differ(name, dtype)


def test_in_stock_pytorch_a_row_does():
    assert any(rows_that_differ(name, torch.float32) for name in ("linear", "vector", "einsum", "gates"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_last_position_alone_equals_itself_among_many(portable, dtype):
    x, layer = torch.randn(1000, 3, 300).to(dtype), torch.nn.Linear(300, 70).to(dtype)
    assert same(layer(x[:1, -1:]), layer(x)[:1, -1:])
    assert same(layer(x[:4, -1:]), layer(x)[:4, -1:])


@pytest.mark.parametrize("length", [1, 7, 16, 255, 256, 700, 4096, 5000])
def test_trailing_zeros_change_no_sum_and_no_product(portable, length):
    a, b = torch.randn(2, 9, length, dtype=torch.float64).unbind()
    a[0], b[0] = -1e-200, 1e-200  # These products underflow to -0.
    for x, y in ((a, b), (a.float(), b.float())):
        for zeros in (1, 300, 9000):
            long_x, long_y = F.pad(x, (0, zeros)), F.pad(y, (0, zeros))
            assert same(long_x @ long_y.T, x @ y.T)
            assert same([long_x.sum(), long_x.sum(1), long_x.T.contiguous().sum(0)], [x.sum(), x.sum(1), x.sum(1)])


def test_memory_format_changes_no_bits_and_is_kept(portable):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.GELU(), torch.nn.AvgPool2d(2)
    )
    x = torch.randn(5, 8, 12, 12)
    plain, last = (with_gradients(model, each) for each in (x, x.contiguous(memory_format=torch.channels_last)))
    assert same(plain, last)
    assert last[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_optimizers_follow_stock_in_every_form(kind):
    options = {"SGD": {"momentum": 0.9, "nesterov": True}, "Adam": {"amsgrad": True, "maximize": True}}.get(kind, {})
    start, gradients = torch.randn(70, 90), torch.randn(5, 70, 90)

    def train(**form):
        weight = torch.nn.Parameter(start.clone())
        optimizer = getattr(torch.optim, kind)([weight], lr=0.1, weight_decay=0.1, **options, **form)
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
        return weight.detach()

    stock = train()
    with samebits.portable():
        plain, foreach, fused = train(), train(foreach=True), train(fused=True)
    for each in (plain, foreach, fused):
        torch.testing.assert_close(each, stock, rtol=1e-4, atol=1e-4)
    assert same(plain, foreach)


def test_the_last_of_several_writes_wins(portable):
    torch.set_num_threads(3)
    index, values = torch.arange(90_000) % 7, torch.arange(90_000.0)
    expected = torch.tensor([max(i for i in range(89_990, 90_000) if i % 7 == place) for place in range(7)]).float()
    assert same(torch.zeros(7).index_put([index], values), expected)
    assert same(torch.zeros(7).index_copy(0, index, values), expected)
    assert same(torch.zeros(7).put(index, values), expected)


def test_ties_go_to_the_lowest_index(portable):
    x = (torch.arange(9000) % 3).float()
    assert x.topk(4).indices.tolist() == [2, 5, 8, 11]
    assert x.argsort().tolist() == sorted(range(9000), key=lambda i: i % 3)


def test_an_operand_may_overlap_the_result(portable):
    x = torch.arange(100.0)
    x[1:].add_(x[:-1])
    assert x.tolist() == [0, *range(1, 198, 2)]


@sweep
def test_promotion_and_out_arguments_are_like_stock():
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float32, torch.float64]
    operands = [torch.full(shape, 3).to(dtype) for dtype in dtypes for shape in ((), (2,))] + [True, 2, 2.5]

    def results():
        found = [op(a, b) for op in (torch.mul, torch.div) for a in operands[::2] + operands[1:-3:4] for b in operands]
        x = torch.ones(2, 3)
        return [*found, torch.sum(x, 1, out=torch.empty(0, dtype=torch.float64)), x.clone().add_(x.double())]

    expected = results()
    with samebits.portable():
        torch.testing.assert_close(results(), expected)


LABELS = torch.tensor([[3, 0, -1, 1], [-1, 0, 0, 0], [1, 1, 2, -1]])
POINTS = torch.linspace(0, 9, 60).view(3, 1, 4, 5).sin()
LIKE_STOCK = {
    "labels end at -1": lambda x: F.multilabel_margin_loss(x[:, 0, :, 0], LABELS, reduction="none"),
    "one margin": lambda x: F.multi_margin_loss(x[0, 0, 0], torch.tensor(1), reduction="none"),
    "nearly twice": lambda x: F.interpolate(x, scale_factor=2.1),
    "nearly once": lambda x: F.interpolate(x, scale_factor=1.1, mode="bilinear"),
    "antialiased": lambda x: F.interpolate(x, (3, 2), mode="bicubic", antialias=True),
    "grid on the edge": lambda x: F.grid_sample(
        POINTS, (x.sign() + (x - x.detach()))[..., 1:3], "bilinear", "border", True
    ),
    "grid beside a NaN": lambda x: F.grid_sample(
        POINTS.where(POINTS != 0, torch.nan), x[..., :2].abs() * 2, align_corners=False
    ),
    "volume": lambda x: F.grid_sample(x[:, None], x[..., None, :3] * 2, "bilinear", "reflection", False),
    "values on the edges of bins": lambda x: x.sum() + torch.histc(torch.arange(101) / 100, 100, 0, 1),
    "equal points": lambda x: torch.cdist(x[0, 0], x[0, 0]),
    "traced": lambda x: torch.jit.trace(lambda x: F.conv2d(x, POINTS[:, :, :2, :2]), x)(x),
    "jacobian": lambda x: (
        torch.autograd.functional.jacobian(
            lambda y: F.scaled_dot_product_attention(y, y, y), x[:1].detach(), vectorize=True
        )
        * x[:1]
    ),
    "normal": lambda x: torch.distributions.MultivariateNormal(x[0, 0, :, 0], (x @ x.mT)[0, 0] + torch.eye(4)).log_prob(
        x[1, 0].T
    ),
}


@pytest.mark.parametrize("name", LIKE_STOCK)
def test_corners_that_opinfo_lacks(name):
    expected = with_gradients(LIKE_STOCK[name], POINTS)
    with samebits.portable():
        torch.testing.assert_close(with_gradients(LIKE_STOCK[name], POINTS), expected, rtol=1e-4, atol=1e-5)


def test_orthogonal_initialisation(portable):
    weight = torch.nn.init.orthogonal_(torch.empty(30, 70))
    torch.testing.assert_close(weight @ weight.T, torch.eye(30))
