"""Every private PyTorch API that samebits calls or patches. Import this only once torch is imported."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

_C: Any = torch._C

#: A pipeline stage learns its shapes here, by running its model on memory that holds anything.
SHAPE_REHEARSAL = (
    "torch.distributed.pipelining.stage",
    "PipelineStage",
    ("_prepare_forward_infra", "_prepare_backward_infra"),
)
COMPILED_GRAPH_MODULE = "torch._inductor.output_code"
#: Where `torch.compile` hands a graph to its backend, and gets the compiled code.
BACKEND_CALL = "torch._dynamo.output_graph", "OutputGraph.call_user_compiler"
#: Where `torch.compile` is given Python code for a built-in function.
SUBSTITUTION = "torch._dynamo.decorators", "substitute_in_graph"

no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
no_transforms = _C._DisableFuncTorch
running_backward_node = _C._current_autograd_node
is_jit_tracing = _C._is_tracing
is_transformed = _C._functorch.is_functorch_wrapped_tensor
is_functionalized = torch._is_functional_tensor
storage_identity: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
plain_item = _C.TensorBase.item  # Out of reach of patches on `Tensor`.
plain_list = _C.TensorBase.tolist
#: For kernels, which write all of their results. `samebits run` has the usual ones fill the memory first.
new_empty: Callable[..., torch.Tensor] = _C.TensorBase.new_empty
empty_like: Callable[..., torch.Tensor] = _C._VariableFunctions.empty_like
empty_strided: Callable[..., torch.Tensor] = _C._VariableFunctions.empty_strided
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
has_function_mode = _C._is_torch_function_mode_enabled
#: By the name of each class of typed storage.
storage_dtypes: Callable[[], dict[str, torch.dtype]] = torch.storage._storage_type_to_dtype_map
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

    def leave(self) -> None:
        """On the thread that entered it. It stays if the program has entered a mode of its own since."""
        depth = _C._len_torch_dispatch_stack()
        if depth and _C._get_dispatch_stack_at(depth - 1) is self:
            _C._pop_torch_dispatch_stack(None)
            _entered.remove(self)

    def stay_beneath(self, *, is_on: bool) -> bool:
        """Switch it on or off in this thread, and say whether it was on.

        It lies beneath all other modes, so that their `with` blocks end as usual.
        """
        others = [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]
        if (self in others) != is_on:
            for _ in others:
                _C._pop_torch_dispatch_stack(None)
            for mode in [self, *others] if is_on else [each for each in others if each is not self]:
                _C._push_on_torch_dispatch_stack(mode)
        return self in others

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """For a while, in this thread."""
        self.enter_for_good()
        try:
            yield
        finally:
            self.leave()


def hide_from_compiler(code: CodeType, *, callees_too: bool) -> None:
    """Keep `torch.compile` from compiling `code` when it runs between two graphs."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    frames.set_code_exec_strategy(code, strategy)


def tell_torchscript(function: object, op: str) -> Callable[[], object]:
    """Have it compile a call of `function` as `op`. Returns the function that takes that back."""
    table = torch.jit._builtins._get_builtin_table()
    table[id(function)] = op
    return lambda: table.pop(id(function), None)


def is_building_graph() -> bool:
    """Whether tensors are stand-ins just now, because a compiler or tracer is running the code."""
    keys = _C._TorchDispatchModeKey
    return bool(is_jit_tracing() or _C._get_dispatch_mode(keys.FAKE) or _C._get_dispatch_mode(keys.PROXY))


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it is a compiler's stand-in."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def node_number(node: Any) -> int:
    """The number that autograd gave a node, in its thread's order."""
    return int(node._sequence_nr())


def never_written(tensor: torch.Tensor) -> bool:
    """As far as its version counter tells."""
    return tensor.is_inference() or tensor._version == 0


def holds_no_data(tensor: torch.Tensor) -> bool:
    """Whether it has no values that could be read."""
    if is_transformed(tensor) or is_functionalized(tensor) or is_fake(tensor):
        return True
    return bool(tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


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


def module_members(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold its own parameters, buffers and children."""
    return [vars(module).get(name, {}) for name in ("_parameters", "_buffers", "_modules")]


def saved_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What `state_dict` gives for an ordinary module, without running hooks, which may wait for other ranks."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, each in torch.nn.Module.named_modules(module, remove_duplicate=False)
        for name, tensor in (*each._parameters.items(), *each._buffers.items())
        if tensor is not None and name not in each._non_persistent_buffers_set
    }


def persistent_buffers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str]]:
    """The path, the owner and the name of each buffer that the `state_dict` has. A shared one comes once."""
    seen = set()
    for path, each in model.named_modules():
        for name, tensor in each._buffers.items():
            if tensor is not None and name not in each._non_persistent_buffers_set and id(tensor) not in seen:
                seen.add(id(tensor))
                yield f"{path}.{name}" if path else name, each, name


def graph_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Each node that a backward pass from these tensors would reach."""
    pending: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def leaves_of(roots: Any) -> Iterator[torch.Tensor]:
    """The tensors to which a backward pass from this list of tensors would give a gradient."""
    if isinstance(roots, list | tuple):
        yield from (node.variable for node in graph_nodes(roots) if hasattr(node, "variable"))


def names_of_returns(op: Any) -> list[str]:
    """Most have none."""
    return [each.name for each in op._schema.returns]


def schema_arguments(op: Any) -> list[tuple[str, bool, bool]]:
    """For each argument of an op: its name, whether the op writes to it, and whether it is an `out=` argument."""
    schema = getattr(op, "_schema", None)
    if schema is None:
        return []
    return [(a.name, bool(a.alias_info and a.alias_info.is_write), a.is_out) for a in schema.arguments]


def keyword_arguments(op: Any) -> list[str]:
    """The names of those that can only be given by name."""
    return [each.name for each in getattr(getattr(op, "_schema", None), "arguments", []) if each.kwarg_only]


def default_arguments(op: Any) -> dict[str, Any]:
    """By name, the value of each argument that may be left out."""
    arguments = getattr(getattr(op, "_schema", None), "arguments", [])
    return {each.name: each.default_value for each in arguments if each.has_default_value()}


def is_composite(op: Any) -> bool:
    """Whether it has no kernel of its own, and calls other ops."""
    if type(op) is not torch._ops.OpOverload or not _C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU"))


def run_composite(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call those other ops, as autograd would have."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def backend_kernel(op: Any, tensors: list[torch.Tensor]) -> Callable[..., Any] | None:
    """What runs the op on these tensors, past every mode."""
    key = _C.DispatchKey.CUDA if any(tensor.is_cuda for tensor in tensors) else _C.DispatchKey.CPU
    if not (hasattr(op, "redispatch") and _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key.name)):
        return None
    return functools.partial(op.redispatch, _C.DispatchKeySet(key))


@contextlib.contextmanager
def modes_set_aside() -> Iterator[None]:
    """Unlike `no_dispatch_modes`, it lets the compiler enter modes of its own."""
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_dispatch_stack(mode)


def is_dispatching() -> bool:
    """Whether ops reach a mode just now. They do not while a mode runs one."""
    is_off = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
    return bool(_C._len_torch_dispatch_stack() and not is_off)


def wait_for(result: Any) -> None:
    """Until the collective op that returned this has ended."""
    for each in result if isinstance(result, tuple | list) else [result]:
        if isinstance(each, torch.ScriptObject):
            _C._distributed_c10d.Work.unbox(each).wait()
        elif isinstance(each, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(each)


def has_plain_values(tensor: torch.Tensor) -> bool:
    """Whether its values are numbers in one storage, as those of a strided or a sparse tensor are."""
    is_unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn
    return not (is_unusual or tensor._is_zerotensor() or is_transformed(tensor) or is_functionalized(tensor))


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a sparse tensor, coalesced or not."""
    with no_dispatch_modes():
        return tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A sparse tensor like this one."""
    *indices, _ = inner_tensors(tensor.detach()) or []
    if tensor.is_sparse:
        options = {"is_coalesced": tensor.is_coalesced(), "check_invariants": False}
        return torch.sparse_coo_tensor(indices[0], values, tensor.shape, **options)  # type: ignore[arg-type]
    return torch.sparse_compressed_tensor(*indices, values, tensor.shape, layout=tensor.layout, check_invariants=False)  # type: ignore[arg-type,misc]


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Without autograd's noticing, which may have saved the tensor."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Nested lists, tuples and dicts, with each tensor changed."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, change, value)


def weak_tensor_dict() -> Any:
    """A dict whose keys are tensors, which it does not keep alive."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def kernel_of(op: Any) -> Any:
    """What calling the op calls, which saves a Python frame."""
    return op._op if type(op) is torch._ops.OpOverload else op


def switch_deterministic_algorithms_on(*, warn_only: bool = True) -> None:
    """Unlike the public switch, this neither imports the compiler nor fills fresh memory."""
    _C._set_deterministic_fill_uninitialized_memory(False)
    _C._set_deterministic_algorithms(True, warn_only=warn_only)


def is_deterministic() -> bool:
    """Whether that switch is on. `torch.compile` takes the answer for a constant, and watches the switch itself."""
    return bool(_C._get_deterministic_algorithms())


is_deterministic._dynamo_marked_constant = True  # type: ignore[attr-defined]


def switch_deterministic_compiler_on() -> None:
    """If the compiler is not imported yet, it reads TORCHINDUCTOR_DETERMINISTIC then."""
    config: Any = sys.modules.get("torch._inductor.config")
    if hasattr(config, "deterministic"):
        config.deterministic = True


def switch_setters() -> list[tuple[Any, str]]:
    """Every way to set a switch that bears on determinism or TF32."""
    functions = ("use_deterministic_algorithms", "set_deterministic_debug_mode", "set_float32_matmul_precision")
    backends: Any = torch.backends
    properties = [(type(each), "__setattr__") for each in (backends.cuda.matmul, backends.cudnn.conv)]
    return [(backends.ContextProp, "__set__"), *properties, *((torch, name) for name in functions)]


set_old_cudnn_tf32: Callable[[bool], None] = _C._set_cudnn_allow_tf32


@contextlib.contextmanager
def deterministic_algorithms(*, warn_only: bool = True) -> Iterator[None]:
    """Inside, the switch is on."""
    was_on, was_warning = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    fill = _C._get_deterministic_fill_uninitialized_memory()
    switch_deterministic_algorithms_on(warn_only=warn_only)
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(was_on, warn_only=was_warning)
        _C._set_deterministic_fill_uninitialized_memory(fill)


def loader_worker_id(process: Any) -> int | None:
    """The worker id, if this unstarted `multiprocessing.Process` is a DataLoader's."""
    target = getattr(process, "_target", None)
    if getattr(target, "__name__", "") != "_worker_loop" or not hasattr(target, "__code__"):
        return None
    arguments = dict(zip(target.__code__.co_varnames, process._args, strict=False))  # type: ignore[union-attr]
    return arguments.get("worker_id")


@contextlib.contextmanager
def as_loader_worker(info: object) -> Iterator[None]:
    """Inside, `get_worker_info` returns this."""
    module: Any = torch.utils.data._utils.worker
    usual, module._worker_info = module._worker_info, info
    try:
        yield
    finally:
        module._worker_info = usual


def is_stock_collate(collate: object) -> bool:
    """Whether it is PyTorch's own, with no handler of the program's for any type."""
    module = torch.utils.data._utils.collate
    handlers = module.default_collate_fn_map.values()
    return collate is module.default_collate and all(inspect.getmodule(each) is module for each in handlers)


def loader_iterator_class() -> Any:
    """The iterator of a DataLoader with workers. The names below are what samebits patches in it."""
    return torch.utils.data.dataloader._MultiProcessingDataLoaderIter


def loader_iterator_base() -> Any:
    """The base of the iterators with and without workers."""
    return torch.utils.data.dataloader._BaseDataLoaderIter


def loader_fetchers() -> tuple[Any, Any]:
    """The classes whose `fetch` makes a batch, from indices and from an iterable data set."""
    fetch: Any = torch.utils.data._utils.fetch
    return fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher


LOADER_NEXT, LOADER_RESET, LOADER_IN_ORDER, LOADER_SEED = "_next_data", "_reset", "_in_order", "_base_seed"
LOADER_MAKE_ITERATOR, LOADER_NEXT_INDEX = "_get_iterator", "_next_index"


def native_file_writer() -> tuple[Any, str]:
    """Where `torch.save` opens a path from C++, out of sight of Python's audit hooks."""
    return torch.serialization._open_zipfile_writer_file, "__init__"


def parallel_for_address() -> int:
    """`torch_parallel_for` of the stable C interface, or 0 before PyTorch 2.10."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
    return 0


all_op_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
ops_with_kernel: Callable[[str], list[str]] = _C._dispatch_get_registrations_for_dispatch_key
no_autocast = _C._DisableAutocast
under_transform: Callable[[], bool] = _C._are_functorch_transforms_active

#: Where `backward` and `grad` both enter the engine. Its first argument holds the outputs.
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")
#: What modes such as `FlopCounterMode` call to see the ops beneath an op.
DECOMPOSE = (torch._ops.OpOverload, "decompose")
COMPILER_MODULE = "torch._dynamo"
#: The module and class of each kind of compiled code that can be called.
COMPILED_CODE = ((COMPILED_GRAPH_MODULE, "CompiledFxGraph"), ("torch._inductor.package.package", "AOTICompiledModel"))
#: Switches that lead to fused kernels, as (read, write).
FUSION_SWITCHES = (
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._jit_can_fuse_on_cpu, _C._jit_override_can_fuse_on_cpu),
    (_C._jit_can_fuse_on_gpu, _C._jit_override_can_fuse_on_gpu),
)


def devices_with_foreach_optimizers() -> tuple[Any, str]:
    """The function that lists the devices on which an optimizer takes its foreach form by default."""
    return sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices"


def adam_step() -> tuple[Any, str]:
    """The function that takes the default step of Adam and AdamW."""
    return sys.modules["torch.optim.adam"], "_single_tensor_adam"


def clipping_halves() -> tuple[Any, str, str]:
    """The functions through which `clip_grad_norm_` takes the norm, and scales the gradients by it."""
    return torch.nn.utils.clip_grad, "_get_total_norm", "_clip_grads_with_norm_"


def has_modes() -> bool:
    """Whether a dispatch mode is on in this thread."""
    return bool(_C._len_torch_dispatch_stack())


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its values lie at its address as its strides say, on a CPU or a CUDA device."""
    return type(tensor) in _PLAIN_TYPES and _C._dispatch_keys(tensor).raw_repr() in _ordinary_keys()


def form_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test of as many ordinary tensors: are they distinct, and each like its own here but for its values?"""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@functools.cache
def _ordinary_keys() -> frozenset[int]:
    found = set()
    for device in ("CPU", "CUDA"):
        names = device, f"Autocast{device}", f"Autograd{device}", "ADInplaceOrView"
        sets = [_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names]
        found |= {functools.reduce(operator.or_, each).raw_repr() for each in (sets, sets[:2])}  # Or in inference mode.
    return frozenset(found)


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def op_named(name: str) -> Any:
    """For a name such as "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def tensor_positions(op: Any) -> list[int]:
    """Those of an op's positional arguments that are tensors."""
    arguments = enumerate(op._schema.arguments)
    return [i for i, each in arguments if isinstance(each.type, torch.TensorType) and not each.kwarg_only]


def has_python_kernel(name: str, key: str) -> bool:
    """Whether `torch.library` has registered one for the op and the dispatch key."""
    keys = (key, "") if key == "CompositeImplicitAutograd" else (key,)
    return any(f"{name.replace('::', '/')}/{each}" in torch.library._impls for each in keys)


def current_kernel(name: str, key: str) -> Callable[..., Any]:
    """The kernel that an op has now, which stays callable after it is overridden."""
    kernel = _C._dispatch_get_computed_kernel_for_dispatch_key(name, key)
    keys = _C.DispatchKeySet(_C.DispatchKey.CUDA if key.endswith("CUDA") else _C.DispatchKey.CPU)
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


class Overrides:
    """Kernels that replace others until `reset`. `torch.library.Library` refuses ops that have a kernel in Python."""

    def __init__(self) -> None:
        self._libraries: dict[str, Any] = {}

    def add(self, kernels: Iterable[tuple[str, str, Callable[..., Any]]]) -> None:
        """Each with the name of its op and its dispatch key."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")
            for name, key, kernel in kernels:
                namespace, _, rest = name.partition("::")
                if namespace not in self._libraries:
                    self._libraries[namespace] = _C._dispatch_library("IMPL", namespace, "")
                self._libraries[namespace].impl(rest, key, kernel, False)

    def reset(self) -> None:
        """Bring the earlier kernels back."""
        while self._libraries:
            self._libraries.popitem()[1].reset()


def decomposition(name: str) -> Callable[..., Any]:
    """PyTorch's own definition of an op in terms of others."""
    found: Callable[..., Any] = torch._decomp.decomposition_table[op_named(name)]
    return found


def suggested_format(x: torch.Tensor) -> torch.memory_format:
    """The memory format that PyTorch would give a result of `x`."""
    return torch._prims_common.suggest_memory_format(x)


def is_in_module_call() -> bool:
    """Whether the `forward` of a module, or one of its hooks, is running in this thread."""
    code = torch.nn.Module._call_impl.__code__
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def recomputations() -> list[tuple[Any, str]]:
    """What activation checkpointing calls before it runs a function again, in the reentrant way and in the other."""
    from torch.utils import checkpoint

    return [(checkpoint, "detach_variable"), (checkpoint._recomputation_hook, "__init__")]
