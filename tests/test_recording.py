"""The recording format, and the streams that feed it."""

import shutil
import sqlite3
from pathlib import Path

import pytest
import torch

from samebits.errors import SamebitsError
from samebits.recording.digest import digest_tensor
from samebits.recording.events import StreamReader, StreamWriter
from samebits.recording.scratch import Recording

# A recording, with ops, of: torch.nn.functional.relu(torch.ones(2, requires_grad=True)).sum().backward()
SAMPLE = Path(__file__).parent / "samples/recording-v1.sqlite"


def test_version_1_opens_and_its_digests_still_mean_the_same():
    recording = Recording.open(SAMPLE)
    [step] = recording.results()
    assert (recording.ending.how, recording.steps()) == ("finished", 1)
    parts = dict(zip(recording.part_names(step), step.part_digests, strict=True))
    assert parts["parameter"] == digest_tensor(torch.ones(2))[1]
    assert ("aten.threshold_backward.default", "backward") in [(op.op, op.phase) for op in recording.ops()]


@pytest.mark.parametrize(
    ("pragma", "message"), [("user_version = 2", "version 2.* 1"), ("application_id = 0", "not a")]
)
def test_a_newer_or_foreign_file_is_refused_by_name(tmp_path, pragma, message):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    database = sqlite3.connect(path)
    database.execute(f"PRAGMA {pragma}")
    database.close()
    with pytest.raises(SamebitsError, match=f"{path.name}.*{message}"):
        Recording.open(path)


def test_a_half_written_line_waits_for_its_end(tmp_path):
    writer, reader = StreamWriter(str(tmp_path)), StreamReader(str(tmp_path))
    writer.write("facts", "main", "a", 1)
    with open(writer.path, "ab", buffering=0) as stream:
        stream.write(b'["facts","main",')
        assert list(reader.read()) == [["facts", "main", "a", 1]]
        stream.write(b'"b",2]\n')
    assert list(reader.read()) == [["facts", "main", "b", 2]]
    assert list(reader.read()) == []
