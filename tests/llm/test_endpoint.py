"""Servers on loopback: a scripted one for what goes wrong, and `transformers serve`."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

KEY = "a-key-that-is-secret"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request.get("prompt") or request["messages"][0]["content"]
        with self.server.lock:
            self.server.seen[prompt] += 1
            nth = self.server.seen[prompt]
        self.server.last = request, self.headers["Authorization"]
        status, body = self.server.script(prompt, nth, request) or (200, prompt.upper())
        if status == 200 and isinstance(body, str):
            body = {"choices": [{"message": {"content": body}, "text": body, "finish_reason": "stop"}]}
        data = body if isinstance(body, bytes) else json.dumps(body if status == 200 else {"error": body}).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Retry-After-Ms": "1"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    (tmp_path / "p.txt").write_text("a\nb\nc\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lock, server.script = Counter(), threading.Lock(), lambda *_: None
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.options = "--endpoint", url, "--model", "m", "--prompts", str(tmp_path / "p.txt"), "--runs", "3"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_requests_run_side_by_side_and_a_finished_job_is_not_reused(llm, server):
    barrier = threading.Barrier(3, timeout=30)
    server.script = lambda prompt, nth, _: (barrier.wait(), (200, "B!") if (prompt, nth) == ("b", 2) else None)[1]
    report = llm(*server.options, "--concurrency", 3, "--seed", 5, "--max-new-tokens", 7)
    assert (report["tar_raw"], report["logits_identical"], report["unstable"][0]["id"]) == (2 / 3, None, "2")
    assert [server.last[0][key] for key in ("model", "temperature", "seed", "max_tokens")] == ["m", 0, 5, 7]
    [saved] = Path("home/responses").iterdir()
    assert llm("--responses", saved)["tar_raw"] == 2 / 3
    assert llm(*server.options, "--concurrency", 3, "--seed", 5, "--max-new-tokens", 7)["verdict"] == "reproducible"


def test_failures_are_retried_counted_apart_and_asked_for_again(llm, server):
    def script(prompt, nth, request):
        errors = {("a", 1): 429, ("a", 2): 503, ("b", 2): 400}
        return (
            (200, {"choices": []}) if (prompt, nth) == ("b", 3) else (code := errors.get((prompt, nth))) and (code, {})
        )

    server.script = script
    report = llm(*server.options, "--no-chat")
    assert [report[key] for key in ("verdict", "tar_raw", "failed_requests")] == ["inconclusive", 1, 2]
    assert server.seen == {"a": 5, "b": 3, "c": 3} and report["scored_prompts"] == 2
    assert llm(*server.options, "--no-chat")["verdict"] == "reproducible" and server.seen == {"a": 5, "b": 5, "c": 3}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"choices": [{"message": {"content": ""}, "finish_reason": "tool_calls"}]}, "only a call of a tool"),
        ({"choices": [{"message": {"content": ""}, "finish_reason": "content_filter"}]}, "filter withheld"),
        ({"choices": [{"message": {"content": [{"text": "B"}]}}]}, "is not text"),
        ({"error": {"message": "Overloaded."}}, "Overloaded."),
    ],
)
def test_a_reply_without_text_is_no_agreement_even_when_the_file_is_scored_later(llm, server, body, words):
    server.script = lambda prompt, nth, _: (200, body) if prompt == "b" else None
    report = llm(*server.options, "-o", "out.csv")
    assert report["failed_requests"] == 3 and words in report["notes"][0]
    assert llm("--responses", "out.csv")["failed_requests"] == 3
    server.script = lambda *_: None
    assert (
        llm(*server.options, "-o", "out.csv")["verdict"] == llm("--responses", "out.csv")["verdict"] == "reproducible"
    )


@pytest.mark.parametrize(("status", "kind"), [(401, "invalid_api_key"), (429, "insufficient_quota")])
def test_a_refusal_ends_the_job_and_the_key_is_written_nowhere(llm, server, monkeypatch, status, kind):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    refusal = status, {"message": f"Not with {KEY}.", "type": kind}
    server.script = lambda prompt, nth, _: refusal if nth == 2 else (200, f"You sent {KEY}")
    report = llm(*server.options, "-o", "out.jsonl")
    assert f"status {status}: Not with ***." in report["reason"] and "from 3 saved" in report["reason"]
    assert server.seen.total() == 4 and server.last[1] == f"Bearer {KEY}"
    assert KEY not in json.dumps(report) + Path("out.jsonl").read_text()


def test_a_model_that_wants_the_new_name_for_the_limit(llm, server):
    error = {"param": "max_tokens", "message": "Use 'max_completion_tokens' instead."}
    server.script = lambda prompt, nth, request: (400, error) if "max_tokens" in request else None
    assert llm(*server.options)["verdict"] == "reproducible" and server.seen.total() == 10


def test_an_output_that_is_not_this_jobs_is_left_alone(llm, server):
    Path("mine.txt").write_text("precious")
    assert "is no saved response" in llm(*server.options, "-o", "mine.txt")["reason"]
    assert Path("mine.txt").read_text() == "precious"
    llm(*server.options, "-o", "out.jsonl")
    assert "for another text, server, model or setting" in llm(*server.options, "-o", "out.jsonl", "--seed=1")["reason"]


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.sweep)])
def test_an_interrupted_job_resumes(project, llm, server, number):
    has_arrived, may_go_on = threading.Event(), threading.Event()
    server.script = lambda *_: (has_arrived.set(), may_go_on.wait(60), None)[2] if server.seen.total() == 5 else None
    job = project.start("llm", *server.options)
    assert has_arrived.wait(60)
    job.send_signal(number)
    assert "Traceback" not in job.communicate()[1] and job.returncode in (130, -9)
    may_go_on.set()
    [saved] = (project.home / "responses").iterdir()
    saved.write_bytes(saved.read_bytes() + b'{"id": "1", "ru')
    report = llm(*server.options)
    assert report["verdict"] == "reproducible" and "4 of the responses were saved" in report["notes"][0]
    assert server.seen.total() == 10


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_no_server(llm, server):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://user:password@127.0.0.1:{bound.getsockname()[1]}"
        reason = llm(*server.options, "--endpoint", url, "--retries", 0)["reason"]
    assert "cannot connect" in reason and "password" not in reason


def test_a_real_server(llm, server, tmp_path):
    from models import saved

    folder, port = saved("llama", tmp_path / "model"), free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen([*command, "--device=cpu"]) as real:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert real.poll() is None
                time.sleep(0.1)
            options = *server.options, "--endpoint", f"http://127.0.0.1:{port}/v1", "--model", folder
            greedy = llm(*options, "--max-new-tokens", 6, "--concurrency", 3, "-o", "out.jsonl")
            sampled = llm(*options, "--max-new-tokens", 6, "--temperature", 5)
        finally:
            real.kill()
    assert (greedy["verdict"], greedy["tar_raw"], sampled["verdict"]) == ("reproducible", 1, "diverges")
    assert len({json.loads(line)["response"] for line in Path("out.jsonl").read_text().splitlines()}) == 3


@pytest.mark.parametrize(
    "content", ['{"id": 1, "score": 0.5}', '{"id": "1", "run": 0}', '{"id": "x", "text": "cut', "[" * 100_000], ids=len
)
def test_an_output_without_a_last_line_end_is_not_taken_for_a_torn_line(llm, server, content):
    Path("mine.json").write_text(content)
    assert "is no saved response" in llm(*server.options, "-o", "mine.json")["reason"]
    assert Path("mine.json").read_text() == content


def test_a_refusal_removes_only_a_file_that_the_job_made(llm, server):
    server.script = lambda *_: (401, {})
    Path("empty").touch()
    for name in ("empty", "new"):
        assert "status 401" in llm(*server.options, "-o", name)["reason"]
    assert Path("empty").exists() and not Path("new").exists()


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("depth", [600, 980, 100_000])
def test_a_deeply_nested_reply_is_a_failed_request(llm, server, status, depth):
    deep = b"[" * depth + b"]" * depth
    server.script = lambda *_: (status, b'{"error": %s, "choices": [{"message": {"content": %s}}]}' % (deep, deep))
    assert llm(*server.options)["failed_requests"] == 9
