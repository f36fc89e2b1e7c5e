"""The response in a server's reply, whether it has just arrived or stands in the output file of a batch."""

from __future__ import annotations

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


def response_in(reply: Any) -> Response | Failure:
    """`reply` is the JSON of a completion or of a chat completion. It may have any shape."""
    try:
        choice = reply["choices"][0]
        reason, message = choice.get("finish_reason"), choice.get("message") or {"content": choice["text"]}
        if reason in _CUT_OFF:
            return Failure(_CUT_OFF[reason])
        text, reasoning = _text_and_reasoning(message)
    except (LookupError, TypeError, AttributeError):
        error = reply.get("error") if isinstance(reply, dict) else None
        return Failure(f"the reply is no completion: {brief(error or reply)}")
    is_still_reasoning = reasoning and reason == "length"
    if not (text or is_still_reasoning) and (text is None or reason in _WITHOUT_TEXT):
        return Failure("the reply has no text" + _WITHOUT_TEXT.get(reason, ""))
    if not (isinstance(text, str | None) and isinstance(reasoning, str)):
        return Failure(f"the reply's content is not text: {brief(message)}")
    return Response(text or "", reasoning=reasoning)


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
