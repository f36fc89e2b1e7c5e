"""The private parts of `torch.compile`'s front end. Import this only once the program has imported that."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
import torch._dynamo

_dynamo: Any = torch._dynamo
_amp: Any = torch.amp
#: What each call of a compiled function asks who is to compile its frames.
CHOICE_OF_COMPILER = (_dynamo.eval_frame, "_callback_from_stance")
#: Otherwise it writes `addcdiv_` and others as ops that round differently, makes tensors of floats, and replaces NumPy.
_SETTINGS = {"enable_dynamo_decompositions": False, "specialize_float": True, "trace_numpy": False}
_SETTINGS |= {"suppress_errors": True}
CAN_KEEP_OPS = all(hasattr(_dynamo.config, name) for name in _SETTINGS)
_IS_COMPILING = (torch.compiler.is_compiling, torch._utils.is_compiling, _dynamo.external_utils.is_compiling)
_ANSWERS = (_dynamo.variables.torch, "tracing_state_functions")
_usual_answers = getattr(*_ANSWERS)
#: Raised by a back end, it has the frame run as ordinary Python.
SkipFrame = _dynamo.exc.SkipFrame
#: Calls of these run the program's own code inside the graph.
CUSTOM_FUNCTION, CHECKPOINT = "autograd_function_apply", "tag_activation_checkpoint"


def stance() -> Any:
    """What `torch.compiler.set_stance` has set last. Its `stance` is the name."""
    return _dynamo.eval_frame._stance


def _answers() -> dict[Any, Any]:
    """Code that asks whether it is being compiled is told no, since it may then compute otherwise, as Mamba's does.

    The truth goes only to those that ask in order to keep a context variable or a stream's state out of the graph.
    """
    asker = _dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    while asker.parent is not None and "compiling" in asker.f_code.co_name:
        asker = asker.parent
    name = asker.f_code.co_name
    is_bookkeeping = "capturing" in name or (name in ("get", "set", "reset") and "ContextVar" in asker.f_globals)
    return {**_usual_answers(), **dict.fromkeys(_IS_COMPILING, is_bookkeeping)}


def compiler(backend: Callable[..., Any], skips: Callable[[CodeType], tuple[bool, bool] | None]) -> Callable[..., Any]:
    """For `CHOICE_OF_COMPILER` to return. To skip a frame, `skips` says whether its callees too, and for good."""
    usual, frames = _dynamo.eval_frame._create_wrapped_callback(backend), torch._C._dynamo.eval_frame

    def convert(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if not (skipping := skips(frame.f_code)):
            with _dynamo.config.patch(_SETTINGS), mock.patch.object(*_ANSWERS, _answers):
                try:
                    return usual(frame, *args, **kwargs)
                except AssertionError:  # Its handling of DDP has some that `suppress_errors` does not reach.
                    logging.getLogger("samebits").warning("torch.compile leaves a frame to eager mode", exc_info=True)
                    skipping = False, True
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if skipping[0] else action.DEFAULT)
        return _dynamo.types.ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=skipping[1])

    convert._torchdynamo_orig_backend = usual  # type: ignore[attr-defined]  # By which it finds compiled frames again.
    return convert


def targets(graph: Any) -> Iterator[tuple[str, str]]:
    """The kind and the name of all that a graph calls. An op's kind is its namespace."""
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            target = node.target
            if isinstance(target, torch._ops.HigherOrderOperator):
                yield "higher order", target.name()
            elif isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
                yield str(target).partition(".")[::2]
            elif node.op.startswith("call_"):
                yield getattr(target, "__module__", None) or node.op, getattr(target, "__name__", str(target))


def gets_gradient(node: Any) -> bool:
    """As the front end has found of a node's result."""
    return bool(getattr(node.meta.get("example_value"), "requires_grad", False))


def start_of_autocast(node: Any) -> Any:
    """For a node that ends an autocast region, the one that began it in the same graph. Otherwise None."""
    is_end = node.target is _amp._exit_autocast and getattr(node.args[0], "target", None) is _amp._enter_autocast
    return node.args[0] if is_end else None


def run_shared_kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The one that an op has for all devices, which calls other ops."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def has_only_shared_kernel(op: Any) -> bool:
    """As above."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(op.name(), "CompositeExplicitAutograd") and not has(op.name(), "CPU")


def weak_identity(x: torch.Tensor) -> Any:
    """Of its storage. It does not keep the memory, and equals no later storage's."""
    return torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
