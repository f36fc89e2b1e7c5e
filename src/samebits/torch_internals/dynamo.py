"""The private parts of `torch.compile`'s front end. Import this only once the program has imported that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch._dynamo

_dynamo: Any = torch._dynamo
#: What each call of a compiled function asks who is to compile its frames.
CHOICE_OF_COMPILER = (_dynamo.eval_frame, "_callback_from_stance")
#: The first would write `addcdiv_` and others as ops that round otherwise, and the second makes tensors of floats.
_SETTINGS = {"enable_dynamo_decompositions": False, "specialize_float": True, "suppress_errors": True}
CAN_KEEP_OPS = all(hasattr(_dynamo.config, name) for name in _SETTINGS)
#: Raised by a back end, it has the frame run as ordinary Python.
SkipFrame = _dynamo.exc.SkipFrame
#: Calls of these run the program's own code inside the graph.
CUSTOM_FUNCTION, CHECKPOINT = "autograd_function_apply", "tag_activation_checkpoint"


def stance() -> Any:
    """What `torch.compiler.set_stance` has set last. Its `stance` is the name."""
    return _dynamo.eval_frame._stance


def compiler(backend: Callable[..., Any], skips: Callable[[CodeType], tuple[bool, bool] | None]) -> Callable[..., Any]:
    """For `CHOICE_OF_COMPILER` to return. To skip a frame, `skips` says whether its callees too, and for good."""
    usual, frames = _dynamo.eval_frame._create_wrapped_callback(backend), torch._C._dynamo.eval_frame

    def convert(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if skipping := skips(frame.f_code):
            action = frames._FrameAction
            strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if skipping[0] else action.DEFAULT)
            return _dynamo.types.ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=skipping[1])
        with _dynamo.config.patch(_SETTINGS):
            return usual(frame, *args, **kwargs)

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


def is_cast_once(x: torch.Tensor) -> bool:
    """Whether autocast keeps its cast of this tensor until its outermost region ends."""
    return x.requires_grad and x.is_leaf and not x._is_view()


def run_shared_kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The one that an op has for all devices, which calls other ops."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def has_only_shared_kernel(op: Any) -> bool:
    """As above."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(op.name(), "CompositeExplicitAutograd") and not has(op.name(), "CPU")  # type: ignore[arg-type]


def weak_identity(x: torch.Tensor) -> Any:
    """Of its storage. It does not keep the memory, and equals no later storage's."""
    return torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())  # type: ignore[no-untyped-call]
