"""Follows the program into its child processes, and gives each a name that is the same in every run."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from samebits import variables
from samebits.recording.events import BACKGROUND, MAIN, WORKER, Site
from samebits.runtime import sites
from samebits.runtime.imports import when_imported
from samebits.runtime.patching import wrap
from samebits.runtime.session import Session, sleep

_Identity = tuple[str, str, Site | None]
_IDENTITY_KEY = "samebits_identity"
#: Workers of pools whose tasks we cannot name. Which of them takes which task is a matter of luck.
_FOREIGN_WORKER = re.compile(r"loky\.backend\.popen|ray/_private/workers")
_FLAGS_THAT_DROP_THE_PROBE = re.compile(r"-[a-zB-DF-HJ-RT-VYZ]*[EIS]\w*")


def introduce(folder: str) -> tuple[str, str]:
    """The name and role of a freshly started interpreter."""
    offered = os.environ.get(variables.PROCESS, "main")
    _let_older_siblings_go_first(folder)
    for number in itertools.count():
        name = f"{offered}+{number}" if number else offered
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.join(folder, "name-" + name.replace(os.sep, ",")[-200:]))
            break
    os.makedirs(os.path.join(folder, f"pid-{os.getpid()}"), exist_ok=True)
    return name, WORKER if _FOREIGN_WORKER.search(" ".join(sys.orig_argv)) else MAIN


def _let_older_siblings_go_first(folder: str) -> None:
    """`python a.py & python b.py` offers both one name. The order in which the shell forked them breaks the tie."""
    parent = os.getppid()
    if os.path.exists(os.path.join(folder, f"pid-{parent}")):
        return
    with contextlib.suppress(OSError), open(f"/proc/{parent}/task/{parent}/children") as listing:
        older = list(itertools.takewhile(lambda pid: pid != str(os.getpid()), listing.read().split()))
        ours = os.path.realpath("/proc/self/exe")
        for _ in range(200):
            older = [pid for pid in older if not os.path.exists(os.path.join(folder, f"pid-{pid}"))]
            if not any(os.path.exists(exe := f"/proc/{pid}/exe") and os.readlink(exe) == ours for pid in older):
                return
            sleep(0.01)


def follow(session: Session) -> None:
    follower = _Follower(session)
    follower.offer_name_to_children()
    if session.role == WORKER:
        session.cannot_observe("what joblib or Ray workers compute and do not send back")
    atexit.register(lambda: session.end("failed" if hasattr(sys, "last_value") else "finished"))
    os.register_at_fork(before=follower.before_fork, after_in_child=follower.after_fork)
    wrap(os, "_exit", follower.exit)
    wrap(os, "execv", follower.execute)
    wrap(os, "execve", follower.execute)
    when_imported("subprocess", lambda module: wrap(module.Popen, "__init__", follower.open_subprocess))
    when_imported("multiprocessing.process", follower.patch_process)
    when_imported("multiprocessing.spawn", follower.patch_spawn)


class _Follower:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._local = _thread._local()
        self._naming = _thread.RLock()
        self._inherited = {name: os.environ[name] for name in variables.ALL if name in os.environ}
        self._our_hash_seed = os.environ.get("PYTHONHASHSEED") == session.plan.hash_seed

    def offer_name_to_children(self) -> None:
        """For the children that start behind our back, as with `os.system`."""
        os.environ[variables.PROCESS] = f"{self._session.name}/child"

    def _become(self, identity: _Identity) -> None:
        self._session.become(*identity)
        self.offer_name_to_children()

    def before_fork(self) -> None:
        session = self._session
        identity = getattr(self._local, "starting", None)
        self._local.forking = identity or (session.lane.child_name("fork"), session.role, sites.trace_back()[0])

    def after_fork(self) -> None:
        self._naming = _thread.RLock()
        self._local.starting = None
        self._become(self._local.forking)

    def exit(self, original: Callable[[int], None], status: int) -> None:
        try:
            self._session.end("failed" if status else "finished")
        finally:
            original(status)

    def execute(self, original: Callable[..., None], path: Any, argv: Any, env: Any = None) -> None:
        self._session.emit("processes", self._session.role, "finished")
        original(path, argv) if env is None else original(path, argv, self._with_probe(env))

    def open_subprocess(self, original: Callable[..., None], popen: Any, args: Any, *rest: Any, **options: Any) -> None:
        if not isinstance(args, str | bytes | os.PathLike):
            args = args if isinstance(args, list | tuple) else list(args)
        words = [os.fsdecode(word) for word in args] if isinstance(args, list | tuple) else os.fsdecode(args).split()
        program = os.path.basename(words[0]) if words else ""
        flags = itertools.takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words[1:])
        route = sites.trace_back()[1]
        if (
            route == sites.DIRECT
            and program.startswith("python")
            and any(map(_FLAGS_THAT_DROP_THE_PROBE.fullmatch, flags))
        ):
            self._session.fact("unobserved-process", " ".join(words[:4]))
        # Libraries run helpers on some runs only (a compiler, on a cold cache), so those are counted apart.
        name = self._session.lane.child_name(
            re.sub(r"[^a-z]", "", program)[:12] + ("" if route == sites.DIRECT else "_")
        )
        if options.get("env") is not None:
            options["env"] = self._with_probe(options["env"]) | {variables.PROCESS: name}
            return original(popen, args, *rest, **options)
        with self._naming:
            path = os.environ.get("PYTHONPATH")
            os.putenv("PYTHONPATH", variables.with_entry(self._inherited[variables.BOOT], path))
            os.putenv(variables.PROCESS, name)
            try:
                return original(popen, args, *rest, **options)
            finally:
                self.offer_name_to_children()

    def _with_probe(self, env: Any) -> dict[str, str]:
        merged = self._inherited | {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        merged["PYTHONPATH"] = variables.with_entry(self._inherited[variables.BOOT], merged.get("PYTHONPATH"))
        if self._our_hash_seed:
            merged.setdefault("PYTHONHASHSEED", self._session.plan.hash_seed)
        return merged

    def patch_process(self, module: Any) -> None:
        wrap(module.BaseProcess, "start", self._start_process)

    def _start_process(self, original: Callable[[Any], None], process: Any) -> None:
        label, role = "process", BACKGROUND if process.daemon else MAIN
        if getattr(getattr(process, "_target", None), "__name__", "") == "_process_worker":
            label, role = "pool", BACKGROUND
        elif "samebits.torch_internals" in sys.modules:
            worker = sys.modules["samebits.torch_internals"].loader_worker_id(process)
            if worker is not None:
                label, role = f"worker{worker}", WORKER
        self._local.starting = (self._session.lane.child_name(label), role, sites.trace_back()[0])
        os.putenv("PYTHONPATH", variables.with_entry(self._inherited[variables.BOOT], os.environ.get("PYTHONPATH")))
        try:
            original(process)
        finally:
            self._local.starting = None

    def patch_spawn(self, module: Any) -> None:
        """Under spawn and forkserver the name travels with the data that the child reads before anything else."""

        def gather(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
            return original(name) | {_IDENTITY_KEY: getattr(self._local, "starting", None)}

        def prepare(original: Callable[[dict[str, Any]], None], data: dict[str, Any]) -> None:
            if identity := data.get(_IDENTITY_KEY):
                self._become(identity)
            original(data)

        def run(original: Callable[..., int], *args: Any) -> int:
            status = original(*args)
            self._session.end("failed" if status else "finished")
            return status

        wrap(module, "get_preparation_data", gather)
        wrap(module, "prepare", prepare)
        wrap(module, "_main", run)
