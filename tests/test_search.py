"""The search for a cause spares the user's time, and says what it knows when it is stopped."""

import json
import signal
import time

from test_findings import MODEL


def test_an_interruption_prints_what_is_known(project):
    source = """
import os, random, time
if os.environ['SAMEBITS_TRIAL'].endswith('run-5'):
    open('asleep', 'w').close()
    time.sleep(600)
model(x * random.random())  # origin
"""
    project.write("train.py", MODEL + source)
    process = project.start("check", "--json", "train.py")
    told = []
    while not told or not told[-1].startswith("run 5"):
        told.append(process.stderr.readline())
        assert told[-1]
    while not (project.folder / "asleep").exists():  # So that the signal does not come while that line is written.
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate()
    assert (process.returncode, stderr.startswith("interrupted")) == (130, True)
    assert told[3].startswith("diverges at step 0, in the output of the model call")
    report = json.loads(stdout)
    [finding] = report["findings"]
    assert (report["verdict"], finding["proved"], finding["first_difference"]["op"]) == (
        "diverges",
        False,
        "aten.mul.Tensor",
    )
    assert f"suspects were random at train.py:{project.line('train.py', '# origin')}" in finding["evidence"]


def test_a_late_fault_is_found_with_the_ops_of_a_few_steps(project):
    source = """
import os, random
from torch.utils._python_dispatch import _get_current_dispatch_mode
innocent, recorded = [random.Random().random(), random.random(), *{'a', 'b'}], 0
for step in range(300):
    recorded += _get_current_dispatch_mode() is not None
    assert recorded < 12
    noise = torch.tensor(random.Random().random() if step == 200 else 0.0)  # origin
    first, second = torch.nn.Identity()((x, x + noise))
    model(second).sum().backward()
"""
    project.write("train.py", MODEL + source)
    done = project.samebits("check", "--json", "train.py")
    report = json.loads(done.stdout)
    [finding] = report["findings"]
    first, line = finding["first_difference"], project.line("train.py", "# origin")
    assert (report["runs"], report["not_observed"], finding["origin"]["line"], first["step"]) == (6, [], line, 200)
    assert first["result"].endswith("1 of 2 tensors, namely second")
    assert 0 < first["max_absolute_difference"] <= first["max_relative_difference"] < 1
    assert f"found unseeded-rng at train.py:{line}, proved\nrun 6" in done.stderr
