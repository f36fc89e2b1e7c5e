"""`[tool.samebits]`"""

import pytest

from samebits.plan import Pins

SHOW = "import os\nprint(os.environ['SAMEBITS_PINS'])"
CONFIG = '[tool.samebits]\nseed = 7\nwarn-only = true\nvary = ["threads", "isa"]\nruns = 3\n# Grüße\n'


def pins(project, *options):
    done = project.samebits("run", *options, str(project.write("show.py", SHOW)))
    assert done.returncode == 0, done.stderr
    return Pins.from_json(done.stdout)


@pytest.mark.parametrize("data", [CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-8-sig")])
def test_defaults_come_from_the_nearest_file_and_options_beat_them(project, data):
    (project.folder.parent / "pyproject.toml").write_bytes(data)
    assert pins(project) == Pins(seed=7, warn_only=True)
    assert pins(project, "--seed", "0", "--no-warn-only") == Pins()
    project.write("pyproject.toml", "[project]\nthis file is broken, and none of our business")
    assert pins(project) == Pins(seed=7, warn_only=True)
    project.write("pyproject.toml", "[tool.samebits]")
    assert pins(project) == Pins()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sead = 1", "unknown key 'sead'; did you mean 'seed'?"),
        ("seed_per_rank = true", "did you mean 'seed-per-rank'?"),
        ("[tool.samebits.xyz]", "unknown key 'xyz'; the choices are allow, detail, every,"),
        ("seed = 1.5", "seed: it must be a whole number, not 1.5"),
        ("seed = true", "seed: it must be a whole number"),
        ("portable = 'no'", "portable: it must be true or false"),
        ("runs = 1", "runs: 1 is not in the range"),
        ("vary = 'thread'", "did you mean 'threads'?"),
        ("vary-env = ['A']", "NAME=VALUE"),
        ("seed = ", "line 2"),
    ],
)
def test_a_mistake_is_named(project, text, message):
    project.write("pyproject.toml", f"[tool.samebits]\n{text}\n")
    done = project.samebits("run", "--", "true")
    assert done.returncode == 2 and message in done.stderr and "pyproject.toml" in done.stderr
    assert project.samebits("run", "--help").returncode == 0


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_projects_file_may_have_any_encoding(project, encoding):
    (project.folder / "pyproject.toml").write_bytes("[project]\n# Grüße\n".encode(encoding))
    assert pins(project) == Pins()


def test_another_encoding_is_not_passed_over(project):
    (project.folder / "pyproject.toml").write_bytes(CONFIG.encode("utf-16"))
    assert "not UTF-8" in project.samebits("run", "--", "true").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--seed", "1"], "add --pinned"), (["--vary", "threads,bach"], "'batch'?"), (["--vary-env", "A"], "NAME=VALUE")],
)
def test_options_of_check(project, options, message):
    done = project.samebits("check", *options, "--", "true")
    assert done.returncode == 2 and message in done.stderr
