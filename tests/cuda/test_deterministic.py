"""Without a GPU the deterministic versions are put in the place of the CPU's kernels."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from bits import same, transposed, with_gradients
from both import DEVICE, moved, needs_gpu, needs_interpreter
from calls import counted, inputs_of

from samebits import devices, torch_internals
from samebits.kernels import deterministic as versions

p = functools.partial
LINE, IMAGE, VOLUME = (2, 2, 7), (2, 2, 5, 7), (1, 2, 4, 5, 3)


def ctc(x, lengths=(3, 0, 2), concatenated=False, **options):
    targets = torch.tensor([[1, 1, 2], [3, 3, 3], [2, 3, 1]], device=x.device)
    targets = torch.cat([row[:n] for row, n in zip(targets, lengths, strict=True)]) if concatenated else targets
    return F.ctc_loss(x.log_softmax(2), targets, (len(x), 4, len(x) - 1), lengths, **options)


def fractional(x):
    return F.fractional_max_pool2d(x, 2, (3, 4), _random_samples=torch.full_like(x[:, :, 0, :2], 0.3).detach())


def nll(x, **options):
    return F.nll_loss(x.contiguous(), counted(x, 70, 2).view(2, 5, 7), x.new_tensor([0.3, 2]), **options)


def unpooled(x):
    pool, unpool = (F.max_pool2d, F.max_unpool2d) if x.dim() == 4 else (F.max_pool3d, F.max_unpool3d)
    return unpool(*pool(x, 2, return_indices=True), 2, output_size=x.shape)


def product(x, source, **options):
    return x.scatter_reduce(1, counted(x, 26, 3).view(2, 13), source, "prod", **options)


def bags(table, **options):
    offsets = torch.tensor([0, 4, 4, 9], device=table.device)
    return F.embedding_bag(counted(table, 14, 5), table, offsets, mode="max", **options)


def with_ties(x):
    return x.round().where(x < 1.3, torch.nan).index_fill(0, counted(x, 1, 1), torch.nan)


DIFFERENTIABLE = {
    "max_unpool2d": (unpooled, IMAGE),
    "max_unpool3d": (unpooled, VOLUME),
    "put": (lambda x, source: x.put(counted(x, 30, 9) - 3, source, True), (3, 4), (30,)),
    "median": (lambda x: x.median(1)[0], (3, 6, 2)),
    "scatter_reduce prod": (product, (3, 4), (2, 13)),
    "scatter_reduce prod without itself": (p(product, include_self=False), (3, 4), (2, 13)),
    "embedding_bag max": (bags, (6, 3)),
    **{
        f"grid_sample {len(shape) - 2}d {mode} {padding} {corners}": (
            p(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners),
            shape,
            grid,
        )
        for shape, grid in ((IMAGE, (2, 3, 4, 2)), (VOLUME, (1, 2, 3, 2, 3)))
        for mode in ("bilinear", "nearest", "bicubic")[: 7 - len(shape)]
        for padding in ("zeros", "border", "reflection")
        for corners in (False, True)
    },
    **{
        f"{mode} {size} {options}": (p(F.interpolate, size=size, mode=mode, **options), shape)
        for mode, shape in (("linear", LINE), ("bilinear", IMAGE), ("bicubic", IMAGE), ("trilinear", VOLUME))
        for size in (3, 9)
        for options in [{}, {"align_corners": True}, {"antialias": True}][: 3 if shape is IMAGE else 2]
    },
    "bicubic by a factor": (p(F.interpolate, scale_factor=1.7, mode="bicubic"), IMAGE),
    "adaptive_avg_pool1d": (p(F.adaptive_avg_pool1d, output_size=3), LINE),
    "adaptive_avg_pool2d": (p(F.adaptive_avg_pool2d, output_size=(3, 9)), IMAGE),
    "adaptive_avg_pool2d of one image": (p(F.adaptive_avg_pool2d, output_size=3), LINE),
    "adaptive_avg_pool3d": (p(F.adaptive_avg_pool3d, output_size=(3, 2, 2)), VOLUME),
    "adaptive_max_pool2d": (p(F.adaptive_max_pool2d, output_size=(3, 4)), IMAGE),
    "adaptive_max_pool3d": (p(F.adaptive_max_pool3d, output_size=(3, 2, 2)), VOLUME),
    "max_pool3d": (p(F.max_pool3d, kernel_size=2, stride=1, padding=1), VOLUME),
    "fractional_max_pool2d": (fractional, IMAGE),
    "avg_pool3d": (p(F.avg_pool3d, kernel_size=3, stride=2, padding=1, ceil_mode=True), VOLUME),
    "avg_pool3d without padding's count": (p(F.avg_pool3d, kernel_size=2, padding=1, count_include_pad=False), VOLUME),
    "avg_pool3d with a divisor": (p(F.avg_pool3d, kernel_size=2, stride=1, divisor_override=3), VOLUME),
    "reflection_pad1d": (p(F.pad, pad=(3, -1), mode="reflect"), LINE),
    "reflection_pad2d": (p(F.pad, pad=(3, 2, 4, 1), mode="reflect"), IMAGE),
    "reflection_pad3d": (p(F.pad, pad=(2, 1, 0, 3, 1, 1), mode="reflect"), VOLUME),
    "replication_pad2d": (p(F.pad, pad=(3, 2, 4, 1), mode="replicate"), IMAGE),
    "ctc_loss": (ctc, (6, 3, 4)),
    "ctc_loss of concatenated targets": (p(ctc, concatenated=True, reduction="none"), (6, 3, 4)),
    "ctc_loss of an impossible target": (p(ctc, lengths=(3, 3, 2), zero_infinity=True), (6, 3, 4)),
    "nll_loss2d": (nll, IMAGE),
    "nll_loss2d summed": (p(nll, reduction="sum", ignore_index=0), IMAGE),
}
FORWARD = {
    "median's indices": (lambda x: with_ties(x).median(1, keepdim=True)[1], (30, 6)),
    "nanmedian's indices": (lambda x: with_ties(x).nanmedian(-1)[1][1:], (30, 6)),
    "scatter_reduce_ prod": (lambda x: x.clone().scatter_reduce_(0, counted(x, 9, 2), x, "prod"), (9,)),
    "histc": (p(torch.histc, bins=7), (999,)),
    "histc in a range": (p(torch.histc, bins=5, min=-1, max=0.5), (33, 9)),
    "histc on the edges": (lambda x: torch.histc((torch.arange(101, dtype=x.dtype) / 100).to(x), 100, 0, 1), (1,)),
    "histc of equal numbers": (lambda x: torch.histc(x * 0, 3), (9,)),
    "bincount": (lambda x: torch.bincount(counted(x, 99, 5), x, 7), (99,)),
}


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def used(monkeypatch):
    """Installs our versions, and lists those that gave a result."""
    found = []

    def noted(function, *args, **kwargs):
        result = function(*args, **kwargs)
        found.extend([function] * (result is not NotImplemented))
        return result

    for name, function in versions.KERNELS.items():
        monkeypatch.setitem(versions.KERNELS, name, p(noted, function))
    overrides = torch_internals.Overrides()
    overrides.add(versions.kernels_for(DEVICE.upper()))
    yield found
    overrides.reset()


def test_they_stay_until_the_last_user_is_done(monkeypatch):
    calls = []
    monkeypatch.setattr(devices, "HAS_CUDA_BUILD", True)
    monkeypatch.setattr(versions, "_users", 0)
    monkeypatch.setattr(versions._overrides, "add", lambda kernels: calls.append("add"))
    monkeypatch.setattr(versions._overrides, "reset", lambda: calls.append("reset"))
    for step in (versions.acquire, versions.acquire, versions.release):
        step()
    assert calls == ["add"]
    versions.release()
    assert calls == ["add", "reset"]


def results(name, inputs):
    torch.manual_seed(1)
    if name in FORWARD:
        return [FORWARD[name][0](*inputs).cpu()]
    return [each.cpu() for each in with_gradients(DIFFERENTIABLE[name][0], *inputs)]


@pytest.mark.parametrize("name", DIFFERENTIABLE | FORWARD)
def test_it_agrees_with_stock(name, used):
    for dtype in (torch.float32, torch.float64):
        inputs = list(map(transposed, inputs_of((DIFFERENTIABLE | FORWARD)[name][1:], dtype)))
        used.clear()
        expected = results(name, inputs)
        assert not used
        with deterministic():
            found, again = (results(name, list(map(moved, inputs))) for _ in range(2))
        # With a GPU, PyTorch has decompositions of its own for some.
        assert used or DEVICE == "cuda"
        assert same(found, again)
        tolerance = 200 * torch.finfo(dtype).eps
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(name, used):
    function, *shapes = DIFFERENTIABLE[name]
    inputs = [moved(x).requires_grad_() for x in inputs_of(shapes, torch.float64)]
    with deterministic():
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_histc_of_one_huge_number(used):
    with deterministic():
        assert torch.histc(torch.full((4,), 1e20, device=DEVICE), 3).tolist() == [0, 4, 0]


def assert_gradient_is_the_transpose(function, x):
    """Of a linear function, as it is computed without a gradient."""
    with deterministic():
        y = function(x)
        upstream = torch.randn_like(y)
        (grad,) = torch.autograd.grad(function(x.requires_grad_()), x, upstream)
    torch.testing.assert_close((grad * x).sum(), (upstream * y).sum(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("size", [3, 7, 11, 14])
def test_nearest_samples_on_ties(dims, size, used):
    grid = F.affine_grid(torch.eye(dims, dims + 1)[None], (1, 1, *[size] * dims), align_corners=False)
    halved = p(F.grid_sample, grid=moved(grid), mode="nearest", align_corners=False)
    assert_gradient_is_the_transpose(halved, moved(torch.randn(1, 2, *[2 * size] * dims)))
    assert used


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if "grid_sample" in name and "zeros" in name])
def test_a_nan_reaches_only_the_samples_that_read_it(name, used):
    x, grid = inputs_of(DIFFERENTIABLE[name][1:], torch.float32)
    x.flatten(2)[..., 0] = torch.nan
    expected = results(name, [x, grid])
    with deterministic():
        torch.testing.assert_close(results(name, [moved(x), moved(grid)]), expected, equal_nan=True)


def test_the_gradient_that_cudnn_would_compute():
    x, grid, grad = inputs_of([IMAGE, (2, 3, 4, 2), (2, 2, 3, 4)], torch.float64)
    expected = torch.ops.aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])
    torch.testing.assert_close(versions.KERNELS["cudnn_grid_sampler_backward"](x, grid, grad), expected)


@pytest.mark.parametrize("factors", [(1.1, 1.1), (1.1, 2.0)])
@pytest.mark.parametrize("name", ["upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bicubic2d_aa"])
def test_a_factor_that_leaves_a_size_as_it_is(name, factors, used):
    resized = p(getattr(torch.ops.aten, name).vec, output_size=None, align_corners=False, scale_factors=factors)
    assert_gradient_is_the_transpose(resized, moved(torch.randn(IMAGE)))


@needs_interpreter
def test_a_forward_op_that_copies_at_equal_sizes(used):
    """As CUDA's does, and the CPU's does not."""
    copying = torch_internals.Overrides()
    copying.add([("aten::upsample_bicubic2d", "CPU", lambda x, *settings: x.clone())])
    try:
        assert_gradient_is_the_transpose(p(F.interpolate, scale_factor=1.1, mode="bicubic"), torch.randn(IMAGE))
    finally:
        copying.reset()


def test_the_form_with_out(used):
    x, out = torch.randn(99, device=DEVICE), torch.empty(0, device=DEVICE)
    with deterministic():
        assert torch.histc(x, 4, out=out) is out
    assert used
    assert torch.equal(out.cpu(), torch.histc(x.cpu(), 4))


@needs_gpu
@pytest.mark.parametrize("start", ["samebits.seed(0)", "pass"])
def test_seed_and_run_supply_them(project, start):
    project.write(
        "pool.py",
        f"""
        import torch, samebits
        {start}
        x = torch.randn(2, 3, 7, 7, device="cuda", requires_grad=True)
        torch.nn.functional.adaptive_max_pool2d(x, 3).cumsum(2).sum().backward()
        print(torch.are_deterministic_algorithms_enabled())
        """,
    )
    done = project.samebits("run", "pool.py") if start == "pass" else project.python("pool.py")
    assert done.stdout == "True\n"
