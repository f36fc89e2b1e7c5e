import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from calls import PRODUCTS

from samebits.kernels.cuda.probes import PROBES

#: The shared memory that a program may have. For sm_80 it is that of the smallest device that runs its code.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
#: Atomics, approximations (`div.full` is one), flushing of denormal numbers, and the tensor cores.
LOOSE = re.compile(r"^(atom|red|mma|wgmma)\.|\.(approx|full|ftz|tf32)\b")
#: Without a rounding mode, ptxas is free to fuse these.
FUSABLE = re.compile(r"(add|sub|mul|mad)\.f(32|64)$")
architectures = pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.sweep), 90])


def compiled(architecture, dtype, *names):
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), str(architecture), dtype, *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for kernel in found["kernels"]:
        assert f".target sm_{architecture}" in kernel["ptx"]
        assert kernel["shared"] <= SHARED_BYTES[architecture]
    return found


def instructions(ptx):
    return set(re.findall(r"(?:^|[{;])\s*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s", ptx, re.MULTILINE))


def loose_in(ptx):
    return sorted(each for each in instructions(ptx) if LOOSE.search(each) or FUSABLE.match(each))


def test_the_search_finds_what_it_looks_for():
    ptx = "\t@%p1 atom.global.add.f32 %f1, [%rd1], %f2;\n\tex2.approx.f32 %f1, %f2;\n\tadd.rn.f32 %f1, %f1, %f1;\n"
    assert loose_in(ptx + "{ mul.f32 %f1, %f1, %f1; }") == ["atom.global.add.f32", "ex2.approx.f32", "mul.f32"]


@architectures
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.sweep)])
def test_every_kernel_compiles_to_exact_instructions(architecture, dtype):
    found = compiled(architecture, dtype)
    assert set(found["reached"]) == set(PROBES)
    assert {each["name"].rpartition(".")[2] for each in found["kernels"]} >= {"sum_blocks", "finish"}
    assert [(each["name"], loose) for each in found["kernels"] if (loose := loose_in(each["ptx"]))] == []
    products = [each["ptx"] for each in found["kernels"] if "gemm" in each["name"]]
    assert products
    assert all({"fma.rn.f32", "fma.rn.f64"} & instructions(ptx) for ptx in products)


@architectures
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.sweep)])
def test_in_16_bits_products_use_the_tensor_cores(architecture, dtype):
    kernels = compiled(architecture, dtype, *PRODUCTS)["kernels"]
    assert {name.partition(".")[0] for each in kernels for name in loose_in(each["ptx"])} - {"wgmma", "mma"} == set()
    assert any("mma" in name for each in kernels for name in instructions(each["ptx"]))
