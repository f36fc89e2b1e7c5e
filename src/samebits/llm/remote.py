"""Responses from an OpenAI-compatible server. The client retries, with backoff and as `Retry-After` says."""

from __future__ import annotations

import contextlib
import hashlib
import os
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

from samebits.errors import SamebitsError
from samebits.files.home import home
from samebits.llm.journal import Journal
from samebits.llm.replies import brief, response_in
from samebits.llm.responses import Collection, Decoding, Failure, Prompt, Response, Run
from samebits.masking import MASK, learn, masked

_RUNS = 5
#: A shorter key, such as the EMPTY of a local server, may be an ordinary word of a response.
_LEAST_SECRET = 12
_NO_QUOTA = "insufficient_quota"
#: If so many prompts are forbidden before any has been answered, it is the key that is.
_MOST_FORBIDDEN = 5


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    #: The name of the environment variable that holds the key.
    key_variable: str
    concurrency: int
    retries: int
    timeout: float


@dataclass(frozen=True)
class _Refusal(Failure):
    """A failure that every other request would meet too."""


@dataclass(frozen=True)
class _Forbidden(Failure):
    """The status 403, which servers give both to a key without permission and to one prompt that they flag."""


def collect(
    server: Server,
    prompts: list[Prompt],
    decoding: Decoding,
    runs: int | None,
    output: str | None,
    progress: Callable[[int, int], None],
) -> Collection:
    """Ask for each prompt `runs` times, but for the responses that an earlier job has saved."""
    runs, client, shown = runs or _RUNS, _Client(server, decoding), masked([server.url])[0]
    requests = {prompt.id: _digest(shown, server.model, decoding, prompt.text) for prompt in prompts}
    path = Path(output) if output else Path(home(), "responses", f"unfinished-{_digest(requests)}.jsonl")
    if not output:
        path.parent.mkdir(mode=0o700, exist_ok=True)
    failures: dict[tuple[str, int], Failure] = {}
    forbidden: set[str] = set()
    # Each run has another order, so that a prompt meets other neighbours.
    jobs = [(each, run) for run in range(runs) for each in random.Random(run).sample(prompts, len(prompts))]
    with contextlib.closing(Journal(path, server.model, requests)) as journal:
        waiting = [(prompt, run) for prompt, run in jobs if (prompt.id, run) not in journal.saved]
        reused = len(jobs) - len(waiting)
        try:
            for done, (job, result) in enumerate(_as_they_come(client, waiting, server.concurrency), reused + 1):
                forbidden.update([job[0].id] if isinstance(result, _Forbidden) and not journal.saved else [])
                if isinstance(result, Response):
                    journal.add(*job, result)
                    forbidden.clear()
                elif isinstance(result, _Refusal) or len(forbidden) == min(_MOST_FORBIDDEN, len(prompts)):
                    kept = f"; the same command goes on from {len(journal.saved):,} saved responses"
                    raise SamebitsError(f"{shown}: {result.reason}{kept if journal.saved else ''}")
                else:
                    failures[job[0].id, job[1]] = result
                progress(done, len(jobs))
        except (SamebitsError, KeyboardInterrupt):
            if journal.saved:
                journal.mark_missing(jobs)
            elif journal.is_new:
                path.resolve().unlink(missing_ok=True)
            raise
        journal.mark_missing(jobs)
        if not (output or failures):  # The same command must measure anew.
            path = path.rename(path.with_name(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"))
    notes = []
    if reused:
        notes.append(f"{reused:,} of the responses were saved by an earlier job, from {journal.since} on")
    again = "; the same command retries those that failed, or starts anew if you delete that file"
    notes.append(f"the responses are in {path}{again if failures else ''}")
    if any(each.reasoning for each in journal.saved.values()):
        incomplete = Failure("it was saved without its reasoning; delete the file of responses, or give another")
        failures |= dict.fromkeys(journal.without_reasoning, incomplete)
    responses: list[list[Response | Failure]] = [
        [failures.get((each.id, run)) or journal.saved[each.id, run] for run in range(runs)] for each in prompts
    ]
    return Collection(f"{server.model} at {shown}", prompts, [Run(str(run)) for run in range(runs)], responses, notes)


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _as_they_come(
    client: _Client, jobs: list[tuple[Prompt, int]], concurrency: int
) -> Iterator[tuple[tuple[Prompt, int], Response | Failure]]:
    """On daemon threads, since an executor would hold Ctrl-C back until every request had ended."""
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask(job: tuple[Prompt, int]) -> None:
        """One request, with its retries."""
        try:
            results.put((job, client.ask(str(job[0].text))))
        except Exception as error:  # The client hands on whatever the server sent, in any shape.
            results.put((job, Failure(f"the reply is no completion: {brief(error)}")))

    for at in range(len(jobs) + concurrency):
        if at >= concurrency:
            yield results.get()
        if at < len(jobs):
            threading.Thread(target=ask, args=(jobs[at],), daemon=True).start()


class _Client:
    def __init__(self, server: Server, decoding: Decoding) -> None:
        self._server, self._decoding = server, decoding
        self._key = os.environ.get(server.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SamebitsError(f"the key in {server.key_variable} has characters that a header cannot carry")
        learn(["--api-key", self._key])  # A server may quote it.
        self._client = openai.OpenAI(
            base_url=server.url,
            api_key=self._key or "none",
            max_retries=server.retries,
            timeout=server.timeout,
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [_never_retry_for_quota]}),
        )
        self._limit_name, self._has_connected = "max_tokens", False

    def ask(self, text: str) -> Response | Failure:
        """One request, with its retries."""
        try:
            return self._ask(text)
        except openai.APIStatusError as error:
            self._has_connected = True
            is_for_all = error.status_code in (401, 402, 404, 405) or _NO_QUOTA in (error.type, error.code)
            body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            hints = {401: f"the key comes from {self._server.key_variable}", 404: "check --model, and the URL's /v1"}
            hint = f" ({hints[error.status_code]})" if error.status_code in hints else ""
            reason = f"status {error.status_code}: {brief(body)}{hint}"
            if is_for_all:
                return _Refusal(reason)
            return _Forbidden(reason) if error.status_code == 403 else Failure(reason)
        except openai.APITimeoutError:
            return Failure(f"no response within {self._server.timeout:g} s")
        except openai.APIConnectionError as error:
            return (Failure if self._has_connected else _Refusal)(f"cannot connect: {brief(error.__cause__)}")

    def _ask(self, text: str) -> Response | Failure:
        client, decoding, limit_name = self._client.with_raw_response, self._decoding, self._limit_name
        options: dict[str, Any] = {"model": self._server.model, "temperature": decoding.temperature}
        options |= {limit_name: decoding.max_new_tokens} | ({} if decoding.seed is None else {"seed": decoding.seed})
        try:
            if decoding.chat:
                reply: Any = client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)
            else:
                reply = client.completions.create(prompt=text, **options)
        except openai.BadRequestError as error:
            # Many servers know only the old name, and some of OpenAI's models only the new one.
            if limit_name != "max_tokens" or error.param != limit_name or "max_completion_tokens" not in error.message:
                raise
            self._limit_name = "max_completion_tokens"
            return self._ask(text)
        self._has_connected = True
        found = response_in(reply.http_response.json())
        if isinstance(found, Failure) or len(self._key) < _LEAST_SECRET:
            return found
        return Response(found.text.replace(self._key, MASK), reasoning=found.reasoning.replace(self._key, MASK))


def _never_retry_for_quota(response: Any) -> None:
    """It has the status of a rate limit, but waiting does not help."""
    if response.status_code == 429 and _NO_QUOTA.encode() in response.read():
        response.headers["x-should-retry"] = "false"
