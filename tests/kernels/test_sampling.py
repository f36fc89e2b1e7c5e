import pytest
import torch
import torch.utils.checkpoint
from bits import restrided, same
from scipy import stats

pytestmark = pytest.mark.usefixtures("portable")

SAMPLERS = {
    "uniform": (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
    "normal": (lambda x: x.normal_(1, 2), stats.norm(1, 2)),
    "exponential": (lambda x: x.exponential_(3), stats.expon(scale=1 / 3)),
    "cauchy": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal": (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    "truncated": (lambda x: torch.nn.init.trunc_normal_(x), stats.truncnorm(-2, 2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_distribution_is_right(name, dtype):
    fill, distribution = SAMPLERS[name]
    x = fill(torch.empty(200_000, dtype=dtype)).numpy()
    assert stats.kstest(x, distribution.cdf).pvalue > 0.001
    assert abs(stats.spearmanr(x[1:], x[:-1]).statistic) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_uniform_never_reaches_its_upper_end(dtype):
    assert torch.rand(300_000, dtype=dtype).max() < 1
    assert torch.empty(300_000, dtype=dtype).uniform_(100, 101).max() < 101


def test_discrete_samples_have_the_right_shares():
    weights = torch.tensor([0.0, 1, 2, 0, 5, 0])
    for drawn in (weights.multinomial(80_000, True), weights.expand(80_000, -1).multinomial(3)[:, 0]):
        assert (drawn.bincount(minlength=6) / 80_000).tolist() == pytest.approx((weights / 8).tolist(), rel=0.04, abs=0)
    assert weights.multinomial(3).sort().values.tolist() == [1, 2, 4]
    assert torch.nn.functional.dropout(torch.ones(200_000), 0.1).count_nonzero() == pytest.approx(180_000, rel=0.005)
    assert torch.empty(200_000).geometric_(0.2).mean().item() == pytest.approx(5, rel=0.01)


DRAWS = [torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.bernoulli_, lambda x, **kw: x.random_(100, **kw)]


@pytest.mark.parametrize("draw", DRAWS)
def test_the_generator_alone_decides(draw):
    x, state = torch.zeros(300, 301), torch.get_rng_state()
    first, second = draw(x.clone()), draw(x.clone())
    assert not same(first, second)
    torch.set_rng_state(state)
    torch.set_num_threads(3)
    assert same(draw(restrided(x)), first)
    own = torch.Generator().set_state(state)
    assert same(draw(x.clone(), generator=own), first)
    assert same(draw(x.clone()), second)


def test_activation_checkpointing_replays_dropout():
    model, x = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3), torch.randn(5, 2, 16, requires_grad=True)
    gradients = []
    for call in (model, lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(call(x).square().sum(), x))
    assert same(*gradients)
