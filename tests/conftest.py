import contextlib
import os

import pytest
from recorded_program import OPS, TRAIN

pytest.register_assert_rewrite("support")
from support import Project  # noqa: E402


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A project with train.py from recorded_program.py, and its recording with ops around the fault, `clean`."""
    project = Project(tmp_path_factory.mktemp("recorded"))
    project.write("train.py", TRAIN)
    project.final_fingerprint = project.record("clean", *OPS, "train.py").stdout.strip()
    return project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def pipe_with(tmp_path):
    """Gives the path of a named pipe that holds these bytes. No check restores one, so runs can count through it."""
    with contextlib.ExitStack() as stack:

        def make(name, data):
            os.mkfifo(path := tmp_path / name)
            stack.enter_context(open(path, "r+b", buffering=0)).write(data)
            return str(path)

        yield make
