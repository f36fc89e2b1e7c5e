"""The response in a server's reply, whether it has just arrived or stands in the output file of a batch."""

from __future__ import annotations

import json
from typing import Any

from samebits.llm.responses import Failure, Response

#: Why a reply may end with an empty text that is not the model's answer.
_WITHOUT_TEXT = {
    "length": "; a model that reasons first needs more --max-new-tokens",
    "tool_calls": ", only a call of a tool",
    "function_call": ", only a call of a tool",
}
#: After these, whatever text has come is only the part that the server got to.
_CUT_OFF = {
    "abort": "the server aborted the request",
    "error": "the server failed while it was generating",
    "content_filter": "the server's filter withheld the reply, or the rest of it",
}
#: What is new in each call of a tool.
_IDS = ("id", "call_id", "container_id")
#: By a status of the Responses API, or its reason for being incomplete.
_AS_FINISH_REASON = {
    "completed": "stop",
    "max_output_tokens": "length",
    "content_filter": "content_filter",
    "failed": "error",
}


def response_in(reply: Any) -> Response | Failure:
    """`reply` is the JSON of a completion, a chat completion or the Responses API. It may have any shape."""
    try:
        choices = [_as_choice(reply)] if reply.get("object") == "response" else reply["choices"]
        ordered = sorted(choices, key=lambda x: x.get("index") or 0)
        first, *others = found = [_response_of(x, is_alone=len(choices) == 1) for x in ordered]
    except (LookupError, TypeError, AttributeError, ValueError):
        error = reply.get("error") if isinstance(reply, dict) else None
        return Failure(f"the reply is no completion: {brief(error or reply)}")
    answers = [each for each in found if isinstance(each, Response)]
    if not others or len(answers) < len(found):
        return next((each for each in found if isinstance(each, Failure)), first)
    return Response(
        "\n".join(x.text for x in answers), reasoning="\n".join(x.reasoning for x in answers if x.reasoning)
    )


def _as_choice(reply: dict[str, Any]) -> dict[str, Any]:
    """What a chat completion would have in place of a reply of the Responses API."""
    parts = [part for item in reply["output"] for part in item.get("content") or item.get("summary") or ()]

    def joined(*kinds: str) -> str:
        return "".join(part.get("text") or part.get("refusal") or "" for part in parts if part["type"] in kinds)

    calls = [item for item in reply["output"] if item["type"] not in ("message", "reasoning")]
    why = str((reply.get("incomplete_details") or {}).get("reason") or reply["status"])
    message = {"content": joined("output_text", "refusal"), "reasoning": joined("reasoning_text", "summary_text")}
    reason = "tool_calls" if calls and why == "completed" else _AS_FINISH_REASON.get(why, "abort")
    return {"finish_reason": reason, "message": message | {"tool_calls": calls}}


def _response_of(choice: dict[str, Any], *, is_alone: bool) -> Response | Failure:
    reason, message = choice.get("finish_reason", ""), choice.get("message") or {"content": choice["text"]}
    if reason in _CUT_OFF:
        return Failure(_CUT_OFF[reason])
    text, reasoning = _text_and_reasoning(message)
    calls = list(filter(None, [*(message.get("tool_calls") or ()), message.get("function_call")]))
    is_still_reasoning = reasoning and reason == "length"
    if not (text or is_still_reasoning or (calls and not is_alone)) and (text is None or reason in _WITHOUT_TEXT):
        return Failure("the reply has no text" + _WITHOUT_TEXT.get(reason, ""))
    if not (isinstance(text, str | None) and isinstance(reasoning, str)):
        return Failure(f"the reply's content is not text: {brief(message)}")
    shown = (json.dumps({key: x for key, x in call.items() if key not in _IDS}, sort_keys=True) for call in calls)
    return Response("\n".join([text or "", *shown]), reasoning=reasoning)


def _text_and_reasoning(message: dict[str, Any]) -> tuple[Any, Any]:
    text, reasoning = message.get("content"), message.get("reasoning_content") or message.get("reasoning") or ""
    if isinstance(text, list) and all(part.get("type") in ("text", "thinking") for part in text):
        thoughts = [piece for part in text if part["type"] == "thinking" for piece in part["thinking"]]
        reasoning += "".join(each if isinstance(each, str) else each.get("text", "") for each in thoughts)
        text = "".join(part["text"] for part in text if part["type"] == "text") or None
    return text or message.get("refusal") or text, reasoning


def brief(message: object) -> str:
    """On one short line."""
    if isinstance(message, RecursionError):
        return "it is nested too deeply"
    return " ".join(str(message).split())[:200]
