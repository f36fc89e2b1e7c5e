"""Entering and leaving, and what is refused."""

import inspect
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from bits import HERE, run_python, same
from torch.utils.flop_counter import FlopCounterMode

import samebits
from samebits import NotPortableError, NotPortableWarning
from samebits.errors import SamebitsError
from samebits.kernels import late_backward


def draw():
    return torch.randn(300, generator=torch.Generator().manual_seed(0))


STOCK = draw()


def is_portable():
    return not same(draw(), STOCK)


def switches():
    return torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()


def test_it_nests_and_restores_stock_even_after_an_error():
    before = switches()
    with pytest.raises(KeyError), samebits.portable():
        with samebits.portable():
            assert is_portable()
        assert is_portable()
        raise KeyError
    assert not is_portable()
    assert switches() == before == (True, True)


def test_as_a_decorator():
    assert samebits.portable(numerics=1)(is_portable)()
    with pytest.raises(TypeError, match="after the call returns"):
        samebits.portable()(lambda: (yield))
    with pytest.raises(TypeError, match=r"@samebits.portable\(\)"):
        samebits.portable(is_portable)
    with pytest.raises(ValueError, match="numerics=2"):
        samebits.portable(numerics=2)


def test_it_covers_other_threads(portable):
    found = []
    thread = threading.Thread(target=lambda: found.append(is_portable()))
    thread.start()
    thread.join()
    assert found == [True]


def test_it_survives_a_fork_after_the_pool_has_run(portable):
    torch.set_num_threads(2)
    x = torch.rand(400, 400) / 9
    expected = (x @ x).T.contiguous().cosh().numpy().tobytes()

    def child():
        raise SystemExit(0 if is_portable() and (x @ x).T.contiguous().cosh().numpy().tobytes() == expected else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_a_refusal_names_the_op_the_line_and_the_way_out(portable):
    with pytest.raises(NotPortableError) as caught:
        line = inspect.currentframe().f_lineno + 1
        torch.special.airy_ai(torch.ones(8))
    parts = "aten.special_airy_ai has", f"{__file__}:{line}", "strict=False", "--allow aten.special_airy_ai"
    assert all(part in str(caught.value) for part in parts)


REFUSED = {
    "linear algebra": lambda: torch.linalg.ldl_factor(torch.eye(3) * 2)[0],
    "complex": lambda: torch.ones(3, dtype=torch.complex64).logcumsumexp(0),
    "another back end": lambda: torch.eye(3).to_sparse() @ torch.ones(3, 3),
    "another namespace": lambda: torch.ops.mkldnn._linear_pointwise(
        torch.ones(2, 2), torch.ones(2, 2), None, "none", [], ""
    ),
    "in backward": lambda: torch.autograd.grad(DISTANCES, POINTS, torch.ones_like(DISTANCES), retain_graph=True)[0],
}
POINTS = torch.eye(3, requires_grad=True)
DISTANCES = torch.pdist(POINTS)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_or_with_one_warning_left_to_stock(name):
    expected = REFUSED[name]()
    with samebits.portable():
        with pytest.raises(NotPortableError):
            REFUSED[name]()
        with samebits.portable(strict=False):
            with pytest.warns(NotPortableWarning):
                torch.testing.assert_close(REFUSED[name](), expected)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                REFUSED[name]()
        with pytest.raises(NotPortableError):
            REFUSED[name]()


@pytest.mark.parametrize("name", ["histogram", "aten::histogram.bin_ct", torch.ops.aten.histogram], ids=str)
def test_single_ops_can_be_allowed(name):
    with samebits.portable(allow=[name]), samebits.portable():
        assert torch.ones(4).histogram(2).hist.tolist() == [0, 4]
        with pytest.raises(NotPortableError):
            REFUSED["linear algebra"]()
    with samebits.portable(), pytest.raises(NotPortableError):
        torch.ones(4).histogram(2)


def test_a_mistake_in_what_is_allowed_is_named():
    with pytest.raises(TypeError, match="a list of ops"):
        samebits.portable(allow="histogram")
    with pytest.raises(ValueError, match="not the name of an op"):
        samebits.portable(allow=[torch.histogram])
    with (
        pytest.raises(SamebitsError, match=r"did you mean aten\.histogram"),
        samebits.portable(allow=["histgram"]),
    ):
        pass
    assert not is_portable()


def test_reports_list_the_allowed_ops_that_ran(project):
    project.write("train.py", "import torch\nprint(torch.rand(9).histogram(3).hist.sum().item())")
    options = "--portable", "--allow", "histogram", "--allow", "special_airy_ai"
    # This comes first, since a check also lists the kernels that its first run compiles.
    assert project.samebits("record", *options, "-o", "run.sbr", "train.py").returncode == 0
    listed = project.check(*options, "train.py")["not_observed"]
    assert [each.split(",")[0] for each in listed] == ["aten.histogram"]
    verified = project.samebits("verify", "run.sbr", "train.py")
    assert (verified.returncode, "aten.histogram, which is allowed" in verified.stdout) == (0, True)
    mistaken = project.samebits("run", "--portable", "--allow", "histgram", "train.py")
    assert (mistaken.returncode, "did you mean" in mistaken.stderr) == (2, True)
    assert "add --portable" in project.samebits("run", "--allow", "histogram", "train.py").stderr


EXTENSION = """
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <Python.h>
static void itself(uint64_t* stack, uint64_t arguments, uint64_t results) {}
static int registered = [] {
    TorchLibraryHandle definitions, kernels;
    aoti_torch_library_init_def(NAME, __FILE__, 1, &definitions);
    aoti_torch_library_def(definitions, "itself(Tensor x) -> Tensor");
    aoti_torch_library_init_impl(NAME, KEY, __FILE__, 1, &kernels);
    return aoti_torch_library_impl(kernels, "itself", itself);
}();
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "imported"};
PyMODINIT_FUNC PyInit_imported() { return PyModule_Create(&module); }
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_an_extension_that_is_loaded_inside_is_refused(tmp_path):
    root = Path(torch.__file__).parent
    for name, key in (("imported", "CPU"), ("loaded", "CompositeImplicitAutograd")):
        command = ["g++", "-shared", "-fPIC", f'-DNAME="{name}"', f'-DKEY="{key}"', "-xc++", "-", "-o", f"{name}.so"]
        command += [f"-I{root}/include", f"-I{sysconfig.get_path('include')}", f"-L{root}/lib", "-ltorch_cpu"]
        subprocess.run(command, input=EXTENSION, text=True, cwd=tmp_path, check=True)
    program = f"""
import torch, pytest, samebits
with samebits.portable():
    import imported
    torch.ops.load_library("{tmp_path}/loaded.so")
    for op in (torch.ops.imported.itself, torch.ops.loaded.itself):
        pytest.raises(samebits.NotPortableError, op, torch.ones(1))
        with samebits.portable(allow=[op]):
            print(op(torch.ones(1)).item())
print(op(torch.ones(1)).item())
"""
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert run_python("-c", program, PYTHONPATH=path).stdout == "1.0\n" * 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_counting_flops_changes_no_bit(portable, mode):
    def results():
        torch.manual_seed(0)
        x, layer = torch.randn(2, 3, 9, 8, requires_grad=True).bfloat16(), torch.nn.Linear(16, 5).bfloat16()
        with mode():
            y = F.mish(F.silu(F.dropout(layer(F.interpolate(x, scale_factor=2, mode="bilinear")), 0.3)))
        return [y, *(torch.autograd.grad(y.square().sum(), x) if y.requires_grad else ())]

    with FlopCounterMode(display=False) as counter:
        counted = results()
    assert same(counted, results())
    assert counter.get_total_flops()


def test_flushed_denormals_are_refused():
    try:
        with samebits.portable():
            assert torch.set_flush_denormal(True)
            with pytest.raises(NotPortableError, match="denormal"):
                torch.ones(3) * 2
        with pytest.raises(NotPortableError, match="denormal"), samebits.portable():
            pass
    finally:
        torch.set_flush_denormal(False)
    assert not is_portable()


def test_a_backward_pass_after_the_context_warns():
    x = torch.ones(3, requires_grad=True)
    with samebits.portable():
        inside = (x * 2).sum()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (x * 2).sum().backward()
    with pytest.warns(NotPortableWarning, match="has closed"):
        (inside + 1).backward()
    late_backward.stop_watching()


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ones(2, 3) @ torch.ones(4, 5),
        lambda: torch.ones(2, 3) @ torch.ones(3, 5).double(),
        lambda: torch.ones(2) + torch.ones(3),
        lambda: torch.ones(1).add_(torch.ones(3)),
        lambda: torch.ones(3).long().add_(0.5),
        lambda: torch.ones(1).expand(3).mul_(2),
        lambda: torch.ones(3).index_add(0, torch.tensor([3]), torch.ones(1)),
        lambda: torch.ones(3).scatter_add(0, torch.tensor([-1]), torch.ones(1)),
        lambda: torch.nn.functional.cross_entropy(torch.ones(2, 3), torch.tensor([0, 3])),
        lambda: torch.nn.functional.conv1d(torch.ones(1, 2, 3), torch.ones(1, 2, 5)),
        lambda: torch.nn.functional.conv1d(torch.ones(1, 2, 9), torch.ones(1, 3, 5)),
        lambda: torch.nn.functional.layer_norm(torch.ones(2, 3), (3,), torch.ones(2)),
        lambda: torch.nn.functional.scaled_dot_product_attention(torch.ones(2, 3), torch.ones(2, 4), torch.ones(2, 4)),
        lambda: torch.ones(3).softmax(1),
        lambda: torch.nn.functional.embedding_bag(torch.tensor([-1]), torch.eye(3), torch.tensor([0])),
        lambda: torch.segment_reduce(torch.ones(6), "sum", lengths=torch.tensor([2, 2])),
    ],
)
def test_bad_arguments_raise_as_in_stock(call):
    with pytest.raises((RuntimeError, IndexError)):
        call()
    with samebits.portable(), pytest.raises((RuntimeError, IndexError)):
        call()


def test_the_table_of_ops_in_the_docs_is_up_to_date():
    root = HERE.parents[1]
    assert run_python(root / "tools/list_ops.py").stdout == (root / "docs/ops.md").read_text(), "run `make docs`"


def test_check_sees_through_the_context(project):
    source = """
        import random, torch, samebits
        with samebits.portable():
            torch.manual_seed(0)
            layer = torch.nn.TransformerEncoderLayer(16, 2, 32)
            layer(torch.randn(5, 2, 16) * random.random()).sum().backward()  # origin
    """
    project.write("train.py", source)
    [finding] = project.check("train.py", env={"SAMEBITS_CACHE": str(project.home / "kernels")})["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("unseeded-rng", project.line("train.py", "# origin"))
