"""The event model, from the probe's sinks to both kinds of recording."""

import contextlib

import pytest

from samebits.plan import Plan
from samebits.recording.facts import NotObserved, Use
from samebits.recording.model import Site
from samebits.recording.sbr.reader import SbrRecording
from samebits.recording.scratch import ScratchRecording
from samebits.recording.streams import StreamReader, StreamWriter
from samebits.sources.clock import MOMENT


def test_a_half_written_line_waits_for_its_end(tmp_path):
    writer, reader = StreamWriter(str(tmp_path)), StreamReader(str(tmp_path))
    writer.write("names", "a", 1)
    with open(writer.path, "ab", buffering=0) as stream:
        stream.write(b'["names",')
        assert list(reader.read()) == [["names", "a", 1]]
        stream.write(b'"b",2]\n')
    assert list(reader.read()) == [["names", "b", 2]]
    assert list(reader.read()) == []


def test_facts_come_back_with_their_types_and_a_key_replaces(tmp_path):
    writer, recording = StreamWriter(str(tmp_path)), ScratchRecording(tmp_path)
    first, second = (Use("knob", time, Site("train.py", 3), "group", 1, MOMENT) for time in (1, 2))
    for process, fact in [("a", first), ("b", first), ("a", second), ("a", NotObserved("x")), ("a", NotObserved("x"))]:
        writer.write_fact(process, fact)
    recording.add(StreamReader(str(tmp_path)).read_rest())
    assert recording.facts_by_process(Use) == [("b", first), ("a", second)]
    assert (recording.uses()[0].site.line, recording.uses()[0].source.cause.category) == (3, "arguments")
    assert [fact.what for fact in recording.facts(NotObserved)] == ["x", "x"]


def test_both_sinks_keep_the_same_results(project):
    project.write(
        "train.py",
        """
        import samebits, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            samebits.watch("bias", model.bias.item())
        torch.save(model.state_dict(), "model.pt")
        """,
    )
    _, scratch = project.trial("train.py", sbr=True)

    def seen(recording, results):
        results = [each for each in results if each.kind != "before"]
        [lane] = recording.main_lanes()
        steps = recording.steps(lane), recording.steps_with_results(lane)
        return steps, [
            (recording.step_of(each), each.kind, each.site and each.site.line, each.parts) for each in results
        ]

    with contextlib.closing(SbrRecording(scratch.sbr_path)) as file:
        lane = file.lanes["rank-0"]
        assert seen(scratch, scratch.results()) == seen(file, file.results(lane, range(len(lane))))
    assert set(scratch.result_counts()) == {"output", "step", "readout", "watch", "save", "final"}


def test_a_plan_refuses_a_field_that_it_lacks():
    assert Plan().but(ops=True, default=2).observe.ops
    with pytest.raises(TypeError, match="opps"):
        Plan().but(opps=True)
