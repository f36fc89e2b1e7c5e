"""Ops are recorded, at the right lines, in programs with an `autograd.Function` and under `torch.compile`."""

import pytest

FUNCTIONS = """
import torch

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2  # forward

    @staticmethod
    def backward(ctx, grad):
        return grad.sin()

class Decorated(Twice):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return helper(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.cos()

class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x + 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad.tan()

def helper(x):
    return x - 1

x = torch.ones(2, requires_grad=True)
x = Twice.apply(x)  # sin
x = Decorated.apply(x)  # cos
x = WithContext.apply(x)  # tan
x.sum().backward()
"""


def test_a_backward_op_has_the_line_that_applied_its_function(project):
    project.write("train.py", FUNCTIONS)
    _, recording = project.trial("train.py", ops=True)
    places = {op.name.split(".")[1]: (op.phase, op.line) for op in recording.ops()}
    for name in ("sin", "cos", "tan"):
        assert places[name] == ("backward", project.line("train.py", f"# {name}"))
    assert places["mul"][1] == project.line("train.py", "# forward")


def test_a_fault_beside_a_function_is_located(project):
    report = project.check(project.copy("custom_function.py"))
    [finding] = report["findings"]
    assert (finding["proved"], finding["origin"]["line"], finding["first_difference"]["line"]) == (True, 18, 18)
    assert not any("was to show" in lost for lost in report["not_observed"])


COMPILED = """
import samebits, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
compiled = torch.compile(model, backend=BACKEND, fullgraph=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    compiled(torch.ones(2, 2)).sum().backward()  # call
    optimizer.step()
print(model[0].weight.tolist())
"""


@pytest.mark.parametrize(
    ("backend", "op"),
    [
        pytest.param("aot_eager", "aten.tanh_backward.default", id="aot_eager"),
        pytest.param("inductor", "torch.compile region", id="inductor", marks=pytest.mark.sweep),
    ],
)
def test_training_under_torch_compile(project, backend, op):
    project.write("train.py", COMPILED.replace("BACKEND", repr(backend)))
    printed, recording = project.trial("train.py", ops=True)
    assert (printed, recording.probe_fault()) == (project.python("train.py").stdout, None)
    backward = {(each.step, each.line) for each in recording.ops() if (each.name, each.phase) == (op, "backward")}
    assert backward >= {(step, project.line("train.py", "# call")) for step in range(2)}
