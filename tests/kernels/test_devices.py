"""Portable ops put their own tensors on the right device, whatever a program leaves on the CPU. See elsewhere.py."""

import json

from bits import HERE, run_python


def test_every_op_and_whole_training_steps():
    found = json.loads(run_python(HERE / "elsewhere.py", "--samples", 2, PYTHONHASHSEED="0").stdout)
    assert not {name: each for name, outcomes in found.items() for each in outcomes if each != "ok"}
    assert sum(map(bool, found.values())) > 500
    assert all(found[name] for name in ("labels", "index_put", "small_gpt", "small_cnn", "mlp", "lstm", "encoder"))
