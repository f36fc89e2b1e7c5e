"""The reader of recordings, on files that are damaged, foreign, newer or made to confuse it."""

import json
import os
import struct
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.analysis.match.by_order import Scope
from samebits.commands.diff import diff
from samebits.errors import SamebitsError
from samebits.recording.sbr import layout, writer
from samebits.recording.sbr.reader import SbrRecording
from samebits.report import as_json, page, terminal

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = (SAMPLES / "recording-v1.sbr").read_bytes()
quick = settings(derandomize=True, max_examples=250, deadline=None, database=None)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    path = tmp_path_factory.mktemp("recordings") / "file"

    def open_bytes(data):
        path.write_bytes(data)
        return SbrRecording(str(path))

    return open_bytes


def frames_of(data):
    at, found = layout.HEADER.size, []
    while at < len(data):
        size, kind = layout.FRAME.unpack_from(data, at)
        found.append((kind, data[at + layout.FRAME.size : (at := at + layout.FRAME.size + size)]))
    return found


def sealed(frames):
    seal, written = layout.START, [writer.frame(*each) for each in frames]
    for each in written:
        seal = layout.chained(seal, each)
    return layout.header(layout.HEADER.size + sum(map(len, written)), len(written), seal) + b"".join(written)


def test_version_1_opens_whole_and_its_digests_still_mean_the_same(project):
    recording = SbrRecording(str(SAMPLES / "recording-v1.sbr"))
    [lane] = recording.lanes.values()
    assert (recording.is_complete, recording.steps(), recording.pins.seed) == (True, 3, 5)
    assert recording.head == "9847932bc3000127e2f531d3e4393952a2134bcfe94c6ebdfc604fa37a6d53b7"
    assert "aten.addmm.default" in [op.name for op in recording.ops(lane.name, 1)]
    assert sealed(frames_of(SAMPLE)) == SAMPLE
    report = project.report("verify", str(SAMPLES / "recording-v1.sbr"), str(SAMPLES / "recorded.py"))
    assert (report["verdict"], report["not_observed"]) == ("reproducible", [])


@quick
@given(st.integers(1, len(SAMPLE) - 1))
def test_truncation_is_named(opened, length):
    with pytest.raises(SamebitsError, match="is truncated"):
        opened(SAMPLE[:length])


@quick
@given(st.integers(0, 70) | st.integers(0, len(SAMPLE) - 1), st.integers(0, 7))
def test_any_flipped_bit_is_caught(opened, at, bit):
    data = bytearray(SAMPLE)
    data[at] ^= 1 << bit
    with pytest.raises(SamebitsError, match="altered" if at >= 16 else None):
        opened(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a samebits recording: it is empty"),
        (b"SQLite format 3\0" * 9, "not a samebits recording"),
        (SAMPLE + b"\n", "altered"),
        (SAMPLE.replace(b"\r\n", b"\n"), "text mode"),
        (SAMPLE[:12] + struct.pack("<I", 2) + SAMPLE[16:], "format version 2, and this samebits reads up to 1"),
        (layout.header(1 << 50, 1, layout.START), "past the size limit"),
        (layout.header(100, 1 << 40, layout.START), "past the size limit"),
        (sealed(frames_of(SAMPLE)[1:]), "altered"),
        (sealed([each for each in frames_of(SAMPLE) if each[1][8:16] != struct.pack("<Q", 1)]), "hash chain breaks"),
    ],
    ids=range(9),
)
def test_the_command_names_the_cause(project, data, message):
    (project.folder / "file").write_bytes(data)
    done = project.samebits("diff", str(SAMPLES / "recording-v1.sbr"), "file")
    assert done.returncode == 2 and "file " in done.stdout and message in done.stdout


def test_a_file_past_the_limit_is_refused_unread(opened):
    path = opened(SAMPLE).path
    os.truncate(path, layout.MOST_BYTES + 1)
    with pytest.raises(SamebitsError, match="past the size limit"):
        SbrRecording(path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\x1b[2J\ud800\0"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def mutated(data, value):
    if isinstance(value, list | dict) and value and data.draw(st.integers(0, 9)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = mutated(data, value[key])
        return value
    return data.draw(VALUES)


@quick
@given(st.data())
def test_a_forged_file_with_good_checksums_gives_a_report_or_a_clear_error(opened, data):
    frames = frames_of(SAMPLE)
    at = data.draw(st.integers(0, len(frames) - 1))
    kind, payload = frames[at]
    if kind == layout.NOTE:
        payload = json.dumps(mutated(data, json.loads(payload))).encode()
    elif kind == layout.OPS:
        rows = mutated(data, json.loads(zlib.decompress(payload[16:])))
        payload = payload[:16] + zlib.compress(json.dumps(rows).encode())
    else:
        *head, size = layout.RESULTS_HEAD.unpack_from(payload)
        start = layout.RESULTS_HEAD.size
        text = json.dumps(mutated(data, json.loads(payload[start : start + size]))).encode()
        payload = layout.RESULTS_HEAD.pack(*head, len(text)) + text + payload[start + size :]
    frames[at] = kind, payload
    other = SbrRecording(str(SAMPLES / "recording-v1-changed.sbr"))
    try:
        recordings = data.draw(st.permutations([opened(sealed(frames)), other]))
        outcome = diff(*recordings, Scope(), details=True)
    except SamebitsError:
        return
    finally:
        other.close()
    shown = terminal.render(outcome, None, 100).plain + as_json.render(outcome, None) + page.render(outcome, "diff")
    assert "\x1b" not in shown and shown.encode()
