"""Every private PyTorch API that samebits calls or patches. Import this only once torch is imported."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

_C: Any = torch._C

COMPILED_GRAPH_MODULE = "torch._inductor.output_code"

no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
no_transforms = _C._DisableFuncTorch
running_backward_node = _C._current_autograd_node
is_jit_tracing = _C._is_tracing
is_transformed = _C._functorch.is_functorch_wrapped_tensor
is_functionalized = torch._is_functional_tensor
storage_identity: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
next_node_number = _C._autograd._get_sequence_nr

#: PyTorch 2.9 frees a mode that only its own stack refers to, as soon as it sets the mode aside.
_entered: list[TorchDispatchMode] = []


class DispatchMode(TorchDispatchMode):
    """A mode that leaves `torch.compile` on and does not import the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports the compiler; `hide_from_compiler` does the same job.

    def enter_for_good(self) -> None:
        """Switch the mode on in this thread. `with mode:` also sets process-wide flags, which threads would garble."""
        _entered.append(self)
        _C._push_on_torch_dispatch_stack(self)


def hide_from_compiler(code: CodeType, *, callees_too: bool) -> None:
    """Keep `torch.compile` from compiling `code` when it runs between two graphs."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    frames.set_code_exec_strategy(code, strategy)


def is_building_graph() -> bool:
    """Whether tensors are stand-ins just now, because a compiler or tracer is running the code."""
    keys = _C._TorchDispatchModeKey
    return bool(is_jit_tracing() or _C._get_dispatch_mode(keys.FAKE) or _C._get_dispatch_mode(keys.PROXY))


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def never_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or tensor._version == 0


def inner_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """The plain tensors that hold the data of a wrapper subclass (DTensor) or of an unusual layout."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return [tensor.wait()]
    if is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, torch.Tensor)]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    return None


def module_state(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers. Unlike `state_dict` and `named_parameters`, it runs no hook and no override."""
    for path, each in torch.nn.Module.named_modules(module):
        for name, tensor in (*each._parameters.items(), *each._buffers.items()):
            if tensor is not None:
                yield f"{path}.{name}" if path else name, tensor


def schema_arguments(op: Any) -> list[tuple[str, bool, bool]]:
    """For each argument of an op: its name, whether the op writes to it, and whether it is an `out=` argument."""
    schema = getattr(op, "_schema", None)
    if schema is None:
        return []
    return [(a.name, bool(a.alias_info and a.alias_info.is_write), a.is_out) for a in schema.arguments]


def kernel_of(op: Any) -> Any:
    """What calling the op calls, which saves a Python frame."""
    return op._op if type(op) is torch._ops.OpOverload else op


def switch_deterministic_algorithms_on() -> None:
    """Unlike the public switch, this neither imports the compiler nor fills fresh memory."""
    _C._set_deterministic_fill_uninitialized_memory(False)
    _C._set_deterministic_algorithms(True, warn_only=True)


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    was_on, warn_only = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    fill = _C._get_deterministic_fill_uninitialized_memory()
    switch_deterministic_algorithms_on()
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(was_on, warn_only=warn_only)
        _C._set_deterministic_fill_uninitialized_memory(fill)


def loader_worker_id(process: Any) -> int | None:
    """The worker id, if this unstarted `multiprocessing.Process` is a DataLoader's."""
    target = getattr(process, "_target", None)
    if getattr(target, "__name__", "") != "_worker_loop" or not hasattr(target, "__code__"):
        return None
    arguments = dict(zip(target.__code__.co_varnames, process._args, strict=False))  # type: ignore[union-attr]
    return arguments.get("worker_id")


def loader_iterator_class() -> Any:
    """The iterator of a DataLoader with workers. The names below are what samebits patches in it."""
    return torch.utils.data.dataloader._MultiProcessingDataLoaderIter


LOADER_NEXT, LOADER_RESET, LOADER_IN_ORDER = "_next_data", "_reset", "_in_order"


def native_file_writer() -> tuple[Any, str]:
    """Where `torch.save` opens a path from C++, out of sight of Python's audit hooks."""
    return torch.serialization._open_zipfile_writer_file, "__init__"
