"""PyTorch's own database of ops as an outside suite. See opinfo.py."""

import json

import pytest
from bits import HERE, run_python

sweep = pytest.mark.sweep


def outcomes(*arguments, **environment):
    found = json.loads(run_python(HERE / "opinfo.py", *arguments, **environment).stdout)
    assert not {name: each["detail"] for name, each in found.items() if each["outcome"] == "wrong"}
    return found


def check_coverage(found):
    for prefix, share in (("", 0.8), ("nn.functional.", 0.95)):
        entries = [each["outcome"] for name, each in found.items() if name.startswith(prefix)]
        print(f"\n{prefix or 'all'}: {entries.count('ok')} of {len(entries)}")
        assert entries.count("ok") >= share * len(entries) > 100


def test_a_few_samples_of_every_entry():
    check_coverage(outcomes("--samples", 2))


@sweep
def test_every_sample_on_two_instruction_sets():
    found = outcomes()
    check_coverage(found)
    assert outcomes("--digests-only", ATEN_CPU_CAPABILITY="default", SAMEBITS_VECTORS="baseline") == found


@sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    found = outcomes("--dtype", dtype, "--samples", 6)
    assert outcomes("--dtype", dtype, "--samples", 6, "--digests-only", ATEN_CPU_CAPABILITY="default") == found
