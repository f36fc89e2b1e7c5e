"""PyTorch's own database of ops as an outside suite. See opinfo.py."""

import json
from collections import Counter

import pytest
from bits import HERE, run_python

sweep = pytest.mark.sweep


def outcomes(*arguments, **environment):
    # Some entries list their samples by iterating a set of strings.
    found = json.loads(run_python(HERE / "opinfo.py", *arguments, PYTHONHASHSEED="0", **environment).stdout)
    assert not {name: each["detail"] for name, each in found.items() if each["outcome"] == "wrong"}
    print(*arguments, len(found), dict(Counter(each["outcome"] for each in found.values())))
    return found


def test_a_few_samples_of_every_twelfth_entry():
    found = outcomes("--samples", 2, "--part", "0/12")
    assert sum(each["outcome"] == "ok" for each in found.values()) > 0.9 * len(found) > 30


@sweep
def test_every_sample_on_two_instruction_sets():
    found = outcomes()
    for prefix, share in (("", 0.95), ("nn.functional.", 0.99)):
        entries = [each["outcome"] for name, each in found.items() if name.startswith(prefix)]
        print(f"{prefix or 'all'}: {entries.count('ok')} of {len(entries)}")
        assert entries.count("ok") >= share * len(entries) > 100
    assert outcomes("--digests-only", ATEN_CPU_CAPABILITY="default", SAMEBITS_VECTORS="baseline") == found


@sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    found = outcomes("--dtype", dtype, "--samples", 6)
    assert outcomes("--dtype", dtype, "--samples", 6, "--digests-only", ATEN_CPU_CAPABILITY="default") == found
