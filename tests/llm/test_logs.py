"""Files of responses that other tools write."""

import json
from pathlib import Path

import pytest


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def batch(name, texts):
    """As `BatchRequestOutput` in OpenAI's OpenAPI document. Every id is new in each batch, and the order is any."""

    def line(custom_id, text):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        body = {"id": f"chatcmpl-{name}", "object": "chat.completion", "created": len(name), "choices": [choice]}
        reply = {"status_code": 200, "request_id": f"req_{name}{custom_id}", "body": body}
        error = None if text else {"code": "batch_expired", "message": "It could not be executed in time."}
        return {
            "id": f"batch_req_{name}{custom_id}",
            "custom_id": custom_id,
            "response": text and reply,
            "error": error,
        }

    return write(name, [line(*each) for each in texts.items()])


def test_the_output_of_batches(llm):
    first = batch("first.jsonl", {"a": "Yes", "b": "No"})
    assert llm("--responses", first, batch("again.jsonl", {"b": "No", "a": "Yes"}))["verdict"] == "reproducible"
    [unstable] = llm("--responses", first, batch("other.jsonl", {"b": "Maybe", "a": "Yes"}))["unstable"]
    assert (unstable["id"], unstable["tokens"]) == ("b", ["No", "Maybe"])
    report = llm(
        "--responses", first, batch("expired.jsonl", {"a": "Yes", "b": None}), batch("few.jsonl", {"a": "Yes"})
    )
    assert (report["verdict"], report["failed_requests"], report["scored_prompts"]) == ("inconclusive", 2, 1)
    assert "agreement takes at least two" in llm("--responses", first)["reason"]
    broken = write("broken.jsonl", [{"custom_id": "a", "response": "Yes", "error": None}])
    assert "broken.jsonl, line 1, is not laid out as" in llm("--responses", first, broken)["reason"]


def samples(name, responses, filters=("none",)):
    """As `evaluate` and `EvaluationTracker.save_results_samples` of lm-eval 0.4.13 write them."""
    rows = [
        {
            "doc_id": number,
            "doc": {"question": f"What is {number} + 1?"},
            "target": str(number + 1),
            "arguments": {"gen_args_0": {"arg_0": f"What is {number} + 1?", "arg_1": {"until": ["\n"]}}},
            "resps": resps,
            "filtered_resps": [kept],
            "filter": kept,
        }
        for kept in filters
        for number, resps in enumerate(responses)
    ]
    return write(name, rows)


def test_the_samples_of_a_task_that_generates(llm):
    filters = "strict-match", "flexible-extract"
    first = samples("a.jsonl", [[["So 1"]], [["So 2"]]], filters)
    report = llm("--responses", first, samples("b.jsonl", [[["So 1"]], [["So 3"]]], filters), "--answer", r"\d")
    assert (report["prompts"], report["tar_raw"], report["accuracy"]["runs"]) == (2, 0.5, [1, 0.5])


def test_the_samples_of_a_task_with_choices(llm):
    def choices(score):
        return [[[["-0.5", "True"]], [[score, "False"]]]]

    first = samples("a.jsonl", choices("-3.25"))
    assert llm("--responses", first, samples("b.jsonl", choices("-3.25")))["verdict"] == "reproducible"
    report = llm("--responses", first, samples("c.jsonl", choices("-3.26")))
    assert (report["verdict"], report["accuracy"]) == ("diverges", None)


def batch_of(name, body):
    line = {"id": name, "custom_id": "a", "response": {"status_code": 200, "body": body}, "error": None}
    return write(name, [line])


def of_responses_api(name, thought="Hm", text="Yes", **fields):
    """As `Response` in the openai package's types/responses, which follow OpenAI's OpenAPI document."""
    output = [
        {"id": f"rs_{name}", "type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]},
        {"id": f"msg_{name}", "type": "message", "content": [{"type": "output_text", "text": text, "annotations": []}]},
    ]
    return batch_of(
        name, {"id": f"resp_{name}", "object": "response", "status": "completed", "output": output} | fields
    )


def test_batches_of_the_responses_api(llm):
    def verdict(**changes):
        return llm("--responses", of_responses_api("first.jsonl"), of_responses_api("again.jsonl", **changes))[
            "verdict"
        ]

    assert [verdict(), verdict(text="No"), verdict(thought="Well")] == ["reproducible", "diverges", "diverges"]
    assert verdict(status="incomplete", incomplete_details={"reason": "max_output_tokens"}) == "reproducible"
    assert verdict(status="incomplete", incomplete_details={"reason": "content_filter"}) == "inconclusive"
    assert verdict(status="cancelled") == "inconclusive"


def test_later_choices_and_calls_of_tools_count(llm):
    def chat(name, second="B", arguments="{}"):
        call = {"id": f"call_{name}", "type": "function", "function": {"name": "look", "arguments": arguments}}
        messages = {"content": "A", "tool_calls": [call]}, {"content": second}
        return batch_of(name, {"choices": [{"message": each, "finish_reason": "stop"} for each in messages]})

    changes = {}, {"second": "C"}, {"arguments": '{"up": 1}'}
    verdicts = [llm("--responses", chat("first.jsonl"), chat("again.jsonl", **each))["verdict"] for each in changes]
    assert verdicts == ["reproducible", "diverges", "diverges"]


def test_so_does_a_later_choice_that_is_only_a_call(llm):
    def chat(name, arguments):
        call = {"id": f"call_{name}", "type": "function", "function": {"name": "look", "arguments": arguments}}
        calling = {"message": {"content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}
        return batch_of(name, {"choices": [{"message": {"content": "A"}, "finish_reason": "stop"}, calling]})

    verdicts = [llm("--responses", chat("a.jsonl", "{}"), chat("b.jsonl", each))["verdict"] for each in ("{}", "[]")]
    assert verdicts == ["reproducible", "diverges"]


@pytest.mark.parametrize("kind", ["custom", "function_call", "local_shell_call"])
def test_so_does_any_other_kind_of_call(llm, kind):
    def reply(name, command):
        if kind == "local_shell_call":
            call = {"id": name, "call_id": name, "type": kind, "action": {"type": "exec", "command": [command]}}
            text = {"type": "message", "content": [{"type": "output_text", "text": "A"}]}
            return batch_of(name, {"object": "response", "status": "completed", "output": [text, call]})
        custom = {"tool_calls": [{"id": name, "type": kind, kind: {"name": "shell", "input": command}}]}
        calls = custom if kind == "custom" else {kind: {"name": "shell", "arguments": command}}
        return batch_of(name, {"choices": [{"message": {"content": "A"} | calls, "finish_reason": "stop"}]})

    verdicts = [llm("--responses", reply("a.jsonl", "ls"), reply("b.jsonl", x))["verdict"] for x in ("ls", "pwd")]
    assert verdicts == ["reproducible", "diverges"]
