"""Who a freshly started interpreter is, in terms that are the same in every run."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Mapping

from samebits import variables
from samebits.recording.model import BACKGROUND, MAIN, WORKER
from samebits.runtime import claims, sites
from samebits.runtime.conflicts import tell_once
from samebits.runtime.session import POOL, Lane, sleep

#: The workers of joblib and Ray, and Ray's services. Which takes which task is luck, so only their tasks count.
_POOL_WORKER = re.compile(r"loky\.backend\.popen|/ray/(_private|dashboard|autoscaler)/\S*\.py")
_FLAGS_THAT_DROP_THE_PROBE = re.compile(r"-[a-zB-DF-HJ-RT-VYZ]*[EIS]\w*")
#: What tells ranks apart under launchers that don't set RANK: Slurm, MPI and Lightning.
_RANK_VARIABLES = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "NODE_RANK", "LOCAL_RANK")
#: Programs and modules that start the ranks of one node.
_AGENTS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")


def introduce() -> Lane:
    """The main lane of this interpreter."""
    name = os.environ.get(variables.PROCESS, "main")
    if (helper := sites.multiprocessing_helper()) and variables.PROCESS in os.environ:
        if helper == "forkserver":
            return _fork_server(name)
        return Lane(f"{name}+{os.getpid()}", MAIN, stream="unnamed/")  # Its parent is about to tell it.
    if _is_rank_among_nodes():  # The agents arrive in any order, and a rendezvous deals the ranks out among them.
        name = f"main/rank-{os.environ['RANK']}"
        number = claims.first_free(f"name {name}")
    elif (task := variables.task_of(os.environ)) and task != os.environ.get(variables.TASK):
        number = claims.first_free(f"name {name}", *map(int, task.split("/")))  # Tasks arrive in any order.
    else:
        _let_older_siblings_go_first()
        number = claims.first_free(f"name {name}")
    if _POOL_WORKER.search(" ".join(sys.orig_argv)):
        lane = Lane(f"{name}/{POOL}-{number}", BACKGROUND, stream=_stream())
    else:
        lane = Lane(f"{name}+{number}" if number else name, MAIN, stream=_stream())
    mark_started(os.getpid())
    return lane


def _fork_server(offered_name: str) -> Lane:
    """It runs the top level of the program, or the modules to preload, for children that inherit what that leaves.

    As with a loader's worker, what it computes counts once it reaches a result elsewhere, and it need not end.
    """
    number = claims.first_free(f"fork server {offered_name}")
    offered = os.environ.get(variables.STREAM, "").partition(" ")[2]
    # Pinned results depend on the stream, so that of a program's only server stays what it has always been.
    stream = "unnamed/" if offered == "rank-0/child" else f"{offered}/server"
    return Lane(f"{offered_name}/server-{number}", WORKER, stream=stream)


def mark_started(pid: int) -> None:
    """Tell the other processes of the run not to wait for this one."""
    claims.claim(f"pid {pid}")


def offer(lane: Lane, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that make the next interpreter this lane. `environment` is that of its parent."""
    stream = f"{_ranks(environment)} {lane.stream}"
    return {variables.PROCESS: lane.name, variables.STREAM: stream, variables.TASK: variables.task_of(environment)}


def drops_the_probe(words: list[str]) -> bool:
    """Whether this command starts Python with a flag that makes it skip `sitecustomize`."""
    flags = itertools.takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words[1:])
    is_python = bool(words) and os.path.basename(words[0]).startswith("python")
    return is_python and any(map(_FLAGS_THAT_DROP_THE_PROBE.fullmatch, flags))


def _ranks(environment: Mapping[str, str]) -> str:
    names = ["RANK"] if "RANK" in environment else [name for name in _RANK_VARIABLES if name in environment]
    return ",".join(f"{name}={environment[name]}" for name in names).replace(" ", "")


def _is_rank() -> bool:
    """Whether it has one of its own, and not just its parent's."""
    return _ranks(os.environ) not in ("", os.environ.get(variables.STREAM, "").partition(" ")[0])


def _is_rank_among_nodes() -> bool:
    """Whether one of several agents of torchrun has started it."""
    return os.environ.get("GROUP_WORLD_SIZE", "1") != "1" and "RANK" in os.environ and _is_rank()


def _stream() -> str:
    """That of a rank, or of a program that a shell starts, has no slash, and is what it would be if it ran alone."""
    stream, is_rank = os.environ.get(variables.STREAM, "").partition(" ")[2], _is_rank()
    if is_rank or not stream:
        numbers = re.findall(r"=([^,/]*)", _ranks(os.environ))
        stream = "rank-" + (".".join(numbers) if set(numbers) - {"0"} else "0")
    arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    program = os.path.basename(arguments[-1]) if arguments else ""
    is_first = not (again := claims.first_free(f"stream {stream} {program}"))
    if "/" in stream:  # Children that a library starts behind our back are all offered one stream.
        return stream if is_first else f"{stream}+{again}"
    if not (is_first or is_rank or program in _AGENTS) and claims.is_held(f"stream {stream} {program} {again - 1}"):
        tell_once(
            f"copies of {program[:40]} run side by side with the same seeds; if they are workers, give each a RANK"
        )
    return stream


def _let_older_siblings_go_first() -> None:
    """`python a.py & python b.py` offers both one name. The order in which the shell forked them breaks the tie."""
    parent = os.getppid()
    if claims.is_claimed(f"pid {parent}") or not os.path.isdir(os.environ.get(variables.CLAIMS, "")):
        return
    with contextlib.suppress(OSError), open(f"/proc/{parent}/task/{parent}/children") as listing:
        older = list(itertools.takewhile(lambda pid: pid != str(os.getpid()), listing.read().split()))
        ours = os.path.realpath("/proc/self/exe")
        for _ in range(200):
            older = [pid for pid in older if not claims.is_claimed(f"pid {pid}")]
            if not any(os.path.exists(exe := f"/proc/{pid}/exe") and os.readlink(exe) == ours for pid in older):
                return
            sleep(0.01)
