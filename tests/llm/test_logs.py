"""Files of responses that other tools write."""

import json
from pathlib import Path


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
