"""A plain check of programs that go on from their own checkpoint if they find one."""

import pytest
from support import swept

PROGRAM = """
    import os, sys, torch

    torch.manual_seed(0)
    os.makedirs("out", exist_ok=True)
    data = torch.arange(48.0).view(12, 4) / 48
    if "cache" in sys.argv:
        generator = None if "careless" in sys.argv else torch.Generator().manual_seed(1)
        if os.path.exists("out/data.pt"):
            data = torch.load("out/data.pt")  # cache
        else:
            torch.save(data := torch.randn(12, 4, generator=generator), "out/data.pt")
    model, first = torch.nn.Linear(4, 1), 0
    optimizer = torch.optim.Adam(model.parameters())
    if os.path.exists("out/last.pt"):
        first, weights, moments, state = torch.load("out/last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)  # resumes
        if "forgetful" not in sys.argv:
            torch.set_rng_state(state)
    for epoch in range(first, int(sys.argv[1])):
        for batch in torch.utils.data.DataLoader(data, 4, shuffle=True):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.save((epoch + 1, model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), "out/last.pt")
    if "evaluate" in sys.argv:
        model(data)
    torch.save(model.state_dict(), "out/final.pt")
"""


@pytest.fixture(autouse=True)
def program(project):
    project.write("train.py", PROGRAM)


def test_a_checkpoint_from_before_the_check_is_named(project):
    assert project.python("train.py", "2").returncode == 0
    where = f"resumes at train.py:{project.line('train.py', '# resumes')} from a checkpoint"
    finished = project.check("--steps=5", "train.py", "2")
    assert finished["verdict"] == "inconclusive" and where in finished["reason"] and not finished["notes"]
    for arguments, what in ((["2", "evaluate"], "any training"), (["3"], "the earlier training")):
        [line] = project.check("train.py", *arguments)["not_observed"]
        assert line.startswith(what) and where in line


@pytest.mark.sweep
def test_one_that_the_same_command_has_made_is_not(project):
    report = project.check("--", "sh", "-c", "rm -rf out; python train.py 1; python train.py 2")
    assert (report["verdict"], report["not_observed"]) == ("reproducible", [])


@pytest.mark.parametrize("steps", swept([4, 5, 6], but=[5]))
def test_a_run_that_steps_has_stopped_may_be_resumed(project, steps):
    report = project.check(f"--steps={steps}", "train.py", "3")
    assert report["verdict"] == "reproducible" and "a second run resumes" in report["notes"][0]


@pytest.mark.sweep
def test_but_not_to_other_results(project):
    [finding] = project.check("--steps=5", "train.py", "3", "forgetful")["findings"]
    assert finding["cause"] == "leftover-state"


def test_a_resume_does_not_hide_a_stale_cache(project):
    [finding] = project.check("train.py", "2", "cache", "careless")["findings"]
    assert (finding["cause"], finding["proved"]) == ("leftover-state", True)
    assert finding["origin"]["line"] == project.line("train.py", "# cache")
    clean = project.check("train.py", "2", "cache")
    assert (clean["verdict"], clean["runs"]) == ("reproducible", 4)
