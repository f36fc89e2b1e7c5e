"""`check` on CPU kernels that behave as PyTorch's CUDA sources say. The paths are those under aten/src/ATen/native."""

STAND_INS = """
    import os, torch

    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")

    def random_bytes(count):
        with open("/dev/urandom", "rb", buffering=0) as device:
            return device.read(count)

    def noise(*shape):
        return torch.tensor(list(random_bytes(torch.Size(shape).numel()))).view(shape)

    def garbage():
        return noise(8).to(torch.uint8).view(torch.int64)[0]

    def attention(q, k, v, *_, **__):
        # transformers/cuda/attention.cu: without dropout, the seed and the offset are at::empty.
        scores = q @ k.mT
        return scores.softmax(-1) @ v, scores.logsumexp(-1), garbage(), garbage()

    def attention_backward(grad, q, k, v, *_, **__):
        weights, of_weights = (q @ k.mT).softmax(-1), grad @ v.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        # transformers/cuda/attention_backward.cu: under warn_only it warns, and still splits the keys.
        races = "RACY" in os.environ and not is_strict()
        return of_scores @ k * (1 + noise(*q.shape) * 2**-20 * races), of_scores.mT @ q, weights.mT @ grad, None

    def is_strict():
        return torch.get_deterministic_debug_mode() == 2

    library.impl("_scaled_dot_product_efficient_attention", attention, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", attention_backward, "CPU")

    def attend(x):
        return aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]

    chosen = {}

    def convolution(x, weight, *_):
        # cudnn/Conv_v8.cpp: with benchmark on, the plans are timed once, and the best is kept in benchmark_cache.
        if torch.backends.cudnn.benchmark and x.shape not in chosen:
            chosen[x.shape] = int.from_bytes(random_bytes(3), "big")
        return (x[:, None] * weight).sum(2) * (1 + chosen.get(x.shape, 0) * 2**-23)

    library.impl("cudnn_convolution", convolution, "CPU")

    def convolve(x, weight):
        return aten.cudnn_convolution(x, weight, [0, 0], [1, 1], [1, 1], 1, False, False, False)

    def cudnn_backward(grad, q, k, v, *_, **__):
        return tuple(each * (1 + noise(*q.shape) * 2**-20) for each in attention_backward(grad, q, k, v)[:3])

    def cudnn_attention(q, k, v, *_, **__):
        return *attention(q, k, v)[:2], None, None, 5, 5, garbage(), garbage(), None

    library.impl("_scaled_dot_product_cudnn_attention", cudnn_attention, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")

    def attend_by_choice(x):
        # transformers/cuda/sdp_utils.cpp, check_cudnn_deterministic: only the strict switch rules cuDNN out.
        return attend(x) if is_strict() else aten._scaled_dot_product_cudnn_attention(x, x, x, None, True)[0]

    def with_atomics(x):
        return x * (1 + noise(*x.shape) * 2**-20 * (not torch.are_deterministic_algorithms_enabled()))

    own = torch.library.Library("like_cuda", "DEF")
    own.define("with_atomics(Tensor x) -> Tensor")
    own.impl("with_atomics", with_atomics, "CPU")
"""

TRAINING = """
    import torch
    from like_cuda import attend, attend_by_choice, convolve

    torch.manual_seed(0)
    weight, x = torch.randn(8, 8, requires_grad=True), torch.randn(1, 2, 5, 8)
    {}
    print(weight.grad.sum().item() if weight.grad is not None else y.sum().item())
"""


def finding_of(project, lines, **environment):
    project.write("like_cuda.py", STAND_INS)
    project.write("train.py", TRAINING.format("\n    ".join(lines)))
    report = project.check("train.py", env=environment)
    [finding] = report["findings"]
    assert finding["proved"]
    return finding


def test_a_choice_that_cudnn_keeps_for_the_process_is_autotuning(project):
    lines = ["torch.backends.cudnn.benchmark = True  # origin", "y = convolve(x, x[..., :1, :1])"]
    finding = finding_of(project, lines)
    assert (finding["cause"], finding["origin"]["line"]) == ("autotuning", project.line("train.py", "# origin"))


def test_the_backward_pass_of_attention_is_pinned_without_warn_only(project):
    lines = ["torch.use_deterministic_algorithms(True, warn_only=True)", "y = attend(x @ weight)"]
    finding = finding_of(project, [*lines, "y.square().sum().backward()"], RACY="1")
    assert finding["first_difference"]["op"].endswith("attention_backward.default")
    assert finding["cause"] == "parallel-reduction" and "without warn_only" in finding["fix"]


def test_cudnns_attention_is_pinned_by_ruling_it_out(project):
    finding = finding_of(project, ["y = attend_by_choice(x @ weight)", "y.square().sum().backward()"])
    assert finding["first_difference"]["op"].endswith("attention_backward.default")
    assert finding["cause"] == "parallel-reduction" and "without warn_only" in finding["fix"]


def test_outputs_that_a_kernel_leaves_as_garbage_take_no_blame(project):
    """The CPU's own LSTM and CTC leave some too."""
    lines = [
        "y = torch.nn.LSTM(8, 8)(attend(x @ weight)[0].transpose(0, 1))[0].log_softmax(2)",
        "y = y * torch.nn.functional.ctc_loss(y, torch.tensor([[1, 2], [3, 0]]), [5, 3], [2, 1])",
        "y = torch.ops.like_cuda.with_atomics(y.detach())",
    ]
    assert finding_of(project, lines)["first_difference"]["op"] == "like_cuda.with_atomics.default"


def test_compare_gives_a_fused_optimizer_its_step_in_float32(project):
    source = """
        import sys, torch

        def fused_step(weights, grads, sums, state_steps, *, lr, **_):
            # cuda/fused_adagrad_utils.cuh, as fused_adam_utils.cuh: the step's address is cast to a float's.
            for weight, grad, step in zip(weights, grads, state_steps):
                weight.sub_(grad * lr * step.view(1).view(torch.float32)[0])

        library = torch.library.Library("aten", "IMPL")
        library.impl("_fused_adagrad_", fused_step, "CPU")
        torch.manual_seed(0)
        weight, grad, step = torch.randn(9), torch.randn(9), torch.tensor(3.0)
        if sys.argv[1:]:
            options = {"lr": 0.1, "lr_decay": 0, "weight_decay": 0, "eps": 0, "maximize": False}
            torch._fused_adagrad_([weight], [grad], [torch.zeros(9)], [step], **options)
        else:
            weight -= grad * 0.3
        torch.save(weight, "weight.pt")
    """
    project.write("step.py", source)
    report = project.report("compare", "step.py", "step.py fused")
    assert (report["verdict"], report["not_observed"]) == ("rounding", [])
