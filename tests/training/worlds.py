"""Runs a function on several ranks with gloo. They are forked from one server, which has imported PyTorch."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "samebits.training.loading", "torch.distributed.fsdp", "pytest"])


def _rank(folder, rank, ranks, function, arguments):
    os.setpgid(0, 0)  # So that its loader's workers can be killed with it.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if ranks:
        options = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=120)}
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", **options)
    try:
        result = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        result = error
    else:
        if ranks:
            dist.barrier()
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)


def start(folder, ranks, function, *arguments):
    """With 0 ranks, there is one process and no group."""
    # One of those processes may import a framework, and start ranks that then have it.
    context = multiprocessing.get_context("fork") if multiprocessing.parent_process() else _CONTEXT
    processes = [
        context.Process(target=_rank, args=(folder, rank, ranks, function, arguments)) for rank in range(ranks or 1)
    ]
    for process in processes:
        process.start()
    return processes


def on_ranks(ranks, function, *arguments):
    """What the function returned or raised on each."""
    with tempfile.TemporaryDirectory() as folder:
        for process in start(folder, ranks, function, *arguments):
            process.join()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks or 1)]


def agreed(ranks, function, *arguments):
    first, *others = on_ranks(ranks, function, *arguments)
    for each in (first, *others):
        if isinstance(each, Exception):
            raise each
    assert all(each == first for each in others)
    return first


def rank():
    return dist.get_rank() if dist.is_initialized() else 0
