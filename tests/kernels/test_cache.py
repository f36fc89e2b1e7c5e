"""Compiling, and the cache of compiled kernels."""

import os
import subprocess
import sys
import time

import pytest
from bits import run_python

PROGRAM = """
import sys, torch, samebits
with samebits.portable():
    print("ready", flush=True)
    sys.stdin.readline() if "wait" in sys.argv else None
    print((torch.ones(9, 9) @ torch.ones(9, 9)).sum().item())
"""


def test_processes_compile_at_once_and_a_later_one_finds_the_kernels(tmp_path):
    options = {"env": {**os.environ, "SAMEBITS_CACHE": str(tmp_path)}, "text": True}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ranks = [subprocess.Popen([sys.executable, "-c", PROGRAM, "wait"], **options, **pipes) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    outputs, errors = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert outputs == ("729.0\n",) * 2
    assert max(text.count("compiling kernels") for text in errors) == 1
    assert run_python("-c", PROGRAM, SAMEBITS_CACHE=str(tmp_path)).stderr == ""

    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    done = run_python("-c", PROGRAM, SAMEBITS_CACHE=str(tmp_path))
    assert done.stdout.endswith("729.0\n")
    assert "compiling kernels" in done.stderr


def test_old_kernels_are_pruned_and_nothing_else(tmp_path, monkeypatch):
    from samebits.kernels.cpu import cache

    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "filled"))
    stale, used, older, newer, new = ("k" + digit * 32 for digit in "01234")
    for name, days in ((stale, 31), (used, 31), (older, 2), (newer, 1), ("keep.txt", 99), (stale + ".mine", 99)):
        cache.write(name, bytes(84))
        os.utime(cache.folder() / name, (0, time.time() - days * 86400))
    assert cache.read(used)
    monkeypatch.setenv("SAMEBITS_CACHE", str(cache.folder().rename(tmp_path / "later")))
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    cache.write(new, b"")
    assert set(os.listdir(cache.folder())) == {used, newer, new, "keep.txt", stale + ".mine"}


def test_graphs_are_equal_if_they_compute_alike():
    from samebits.kernels.lang.values import F32, F64, graph_of

    assert len({graph_of(lambda x: x * 2.0 + 0.0, F32), graph_of(lambda y: y * 2 + 0, F32)}) == 1
    assert (
        len({graph_of(lambda x: x + 0.0, F32), graph_of(lambda x: x + -0.0, F32), graph_of(lambda x: x + 0.0, F64)})
        == 3
    )


def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "home").touch()  # Even root cannot make a folder in a file.
    done = run_python("-c", PROGRAM, HOME=str(tmp_path / "home"), SAMEBITS_CACHE="", XDG_CACHE_HOME="")
    assert done.stdout.endswith("729.0\n")
    assert done.stderr.count("set SAMEBITS_CACHE") == 1


def test_without_the_extra_the_error_names_it():
    program = "import sys, samebits\nsys.modules['llvmlite'] = None\ntry:\n    samebits.portable().__enter__()\n"
    assert "'portable' extra" in run_python("-c", program + "except Exception as error:\n    print(error)").stdout


@pytest.mark.sweep
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs LLVM's x86 back end")
def test_the_code_for_avx512_compiles_and_uses_its_registers():
    program = """
import torch, llvmlite.binding as llvm
from samebits.kernels.cpu import gemm, launch, target
from samebits.kernels.lang import to_llvm
form = gemm.Form(torch.float32, "p", "p", False, "j")
source = to_llvm.rendered(launch.graph(gemm._kernel.__wrapped__.args[0], form)[0], "product")
machine = target.target()._replace(cpu="skylake-avx512", features="-prefer-256-bit").machine()
lines = machine.emit_assembly(llvm.parse_assembly(source)).splitlines()
print(sum("vfmadd" in line and "zmm" in line for line in lines))
"""
    assert int(run_python("-c", program, SAMEBITS_VECTORS="512").stdout) > 24
