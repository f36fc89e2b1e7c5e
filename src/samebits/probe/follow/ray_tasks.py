"""Names each task and actor of Ray by the order in which it was submitted.

The name does not travel with the task, which must stay fit for a worker without the probe. The submitter leaves it in
the folder that the processes of the run share, under the id that Ray has given the task.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from samebits import variables
from samebits.probe.follow import tasks
from samebits.recording.model import BACKGROUND, MAIN, Site
from samebits.runtime import claims, sites
from samebits.runtime.borrowing import borrowers
from samebits.runtime.faults import guarded
from samebits.runtime.imports import wrap_on_import
from samebits.runtime.patching import before, transparent
from samebits.runtime.session import Lane, Session, sleep

#: The modules that only pass on the program's call of `remote`.
_FRONT = ("ray.remote_function", "ray.actor", "ray._private.auto_init_hook", "ray.util.tracing.tracing_helper")


def follow(session: Session) -> None:
    """Wrap both ends: where tasks and actors are submitted, and where a worker takes them up."""
    folder = os.environ[variables.CLAIMS]
    submitter, worker = _Submitter(session, _Names(folder)), _Worker(session, _Names(folder))
    wrap_on_import("ray._private.node", "Node.start_ray_processes", before(_claim_cluster))
    wrap_on_import("ray", "init", _init)
    wrap_on_import("ray.remote_function", "RemoteFunction._remote", submitter.submit_task)
    wrap_on_import("ray.actor", "ActorClass._remote", submitter.create_actor)
    wrap_on_import("ray.actor", "ActorHandle._actor_method_call", before(submitter.call_actor))
    manager = "ray._private.function_manager"
    wrap_on_import(manager, "FunctionActorManager.get_execution_info", worker.load_function)
    wrap_on_import(manager, "FunctionActorManager.load_actor_class", before(worker.become_actor))


def _claim_cluster(node: Any) -> None:
    """Its workers will descend from this process, and so have the probe."""
    claims.claim(f"ray {node.session_name}")


def _init(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Ray picks ports and names with the global generator of `random`, which is no draw of the program's."""
    borrowers.append(_init)
    try:
        return original(*args, **kwargs)
    finally:
        borrowers.remove(_init)


def _this_worker() -> Any:
    return sys.modules["ray._private.worker"].global_worker


class _Names:
    """The lanes of tasks and actors, by their ids. Each is the text of a link, which appears whole or not at all."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def _path(self, key: str) -> str:
        return os.path.join(self._folder, f"ray-{key}")

    @contextlib.contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        lock = os.open(self._path("lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, how)
            yield
        finally:
            os.close(lock)

    def submitting(self) -> contextlib.AbstractContextManager[None]:
        """A worker may get a task before its submitter has learnt the id. It waits as long as anyone is in here."""
        return self._locked(fcntl.LOCK_SH)

    def leave(self, key: str, lane: Lane, *, has_rivals: bool) -> None:
        with contextlib.suppress(FileExistsError):  # As with `get_if_exists`.
            os.symlink(json.dumps([lane.name, lane.role, lane.site, lane.stream, has_rivals]), self._path(key))

    def find(self, key: str) -> tuple[Lane, bool] | None:
        """The lane, and whether it has rivals."""
        while not os.path.islink(self._path(key)):
            with contextlib.suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not os.path.islink(self._path(key)):
                    return None
            sleep(0.0005)
        name, role, site, stream, has_rivals = json.loads(os.readlink(self._path(key)))
        return Lane(name, role, site and Site(*site), stream), has_rivals

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(key))


class _Submitter:
    def __init__(self, session: Session, names: _Names) -> None:
        self._session, self._names = session, names

    def submit_task(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        lane = tasks.new_lane("ray-task", MAIN, *_FRONT)
        has_rivals = tasks.meets_rivals(self._session.lane, function._uuid)
        if has_rivals and sites.trace_back(*_FRONT)[1] == sites.DIRECT:
            tasks.note_luck()
        with self._names.submitting():
            made = original(function, *args, **kwargs)
            reference = made[0] if isinstance(made, list) else made
            if reference is not None and self._is_in_reach():
                reference = reference.completed() if hasattr(reference, "completed") else reference
                self._names.leave(_key(reference.task_id()), lane, has_rivals=has_rivals)
        return made

    def create_actor(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lane = tasks.new_lane("actor", MAIN, *_FRONT)
        with self._names.submitting():
            handle = original(*args, **kwargs)
            if self._is_in_reach():
                self._names.leave(_key(handle._actor_id), lane, has_rivals=True)
        return handle

    def call_actor(self, handle: Any, *_: object, **__: object) -> None:
        is_free = handle._ray_allow_out_of_order_execution or self._session.lane is not self._session.main
        if is_free and sites.calling_owner(*_FRONT) == sites.USER:
            self._session.cannot_force("the order of the calls of a Ray actor that has several callers or threads")

    def _is_in_reach(self) -> bool:
        node = _this_worker().node
        if node is not None and claims.is_claimed(f"ray {node.session_name}"):
            return True
        tasks.note_out_of_reach("a Ray cluster that was started outside this run")
        return False


class _Worker:
    def __init__(self, session: Session, names: _Names) -> None:
        self._session, self._names = session, names
        self._actor: Lane | None = None
        self._enter_task, self._enter_thread = guarded(self._find_task), guarded(self._name_thread)

    def become_actor(self, *_: object, **__: object) -> None:
        """Before its class is loaded, so that a seed at the top of its module stands."""
        actor = _this_worker().actor_id
        if actor.is_nil() or self._actor is not None:  # A class is also loaded for a handle.
            return
        if found := self._names.find(_key(actor)):
            self._actor = lane = found[0]
            # The process is background, since Ray kills it when it is done with it.
            self._session.become(lane.part("/process", BACKGROUND, lane.site))
            self._session.lane = lane
            tasks.take_over_process(has_rivals=True)

    def load_function(self, original: Callable[..., Any], manager: Any, job: Any, descriptor: Any) -> Any:
        info = original(manager, job, descriptor)
        run = self._run_method if descriptor.is_actor_method() else self._run_task
        return info._replace(function=functools.wraps(info.function)(functools.partial(run, info.function)))

    @transparent
    def _run_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._enter_thread()
        return method(*args, **kwargs)

    def _name_thread(self) -> None:
        """Ray's own threads would otherwise all have one name, and so one stream."""
        if self._actor is not None and self._session.lane.is_native:
            self._session.lane = self._actor.child("thread", BACKGROUND, self._actor.site)

    def _find_task(self) -> tuple[str, Lane, bool] | None:
        key = _key(_this_worker().current_task_id)
        if (found := self._names.find(key)) is None:
            tasks.note_out_of_reach("Ray with num_returns=0")
            return None
        return key, *found

    @transparent
    def _run_task(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (found := self._enter_task()) is None:
            return function(*args, **kwargs)
        key, lane, has_rivals = found
        result = tasks.Task(function, lane, in_process=True, has_rivals=has_rivals)(*args, **kwargs)
        if isinstance(result, GeneratorType):
            return self._run_generator(result, key, lane)
        self._names.remove(key)  # After a failure it stays, for Ray may try again.
        return result

    @transparent
    def _run_generator(self, generator: Iterator[Any], key: str, lane: Lane) -> Iterator[Any]:
        with tasks.entered(lane):
            yield from generator
        self._names.remove(key)


def _key(identity: Any) -> str:
    return f"{_this_worker().node.session_name}-{identity.hex()}"
