"""Runs OpInfo and training steps in portable mode on tensors that claim to lie on another device. Prints the outcomes.

    python elsewhere.py [--samples N] [NAME ...]

The tensors hold CPU data, and take the routes of CUDA tensors. Stock ops refuse to mix devices as on CUDA: a CPU tensor
may join only as a number without dimensions (aten/src/ATen/TensorIterator.cpp, compute_types), or as an index
(native/TensorAdvancedIndexingUtils.h, make_info). The device is called meta, as a build without CUDA can name no other.
"""

import argparse
import collections
import contextlib
import copy
import functools
import json
import traceback
import warnings

import programs
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits
from samebits import devices

DEVICE = torch.device("meta")
TAKE_NUMBERS = {"where", "masked_fill", "fill", "index_fill", "index_put", "_index_put_impl", "floor_divide", "complex"}
INDEXING = {"index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl"}
#: Their results are whatever memory held, or PyTorch makes a tensor of a list for them, and drops its data.
LEFT_OUT = "empty", "resize", "__getitem__"


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_meta = True, False

    def __new__(cls, held):
        assert held.is_cpu
        options = {"storage_offset": held.storage_offset(), "dtype": held.dtype, "device": DEVICE}
        made = cls._make_wrapper_subclass(cls, held.shape, held.stride(), **options)
        torch._C._set_conj(made, held.is_conj())
        torch._C._set_neg(made, held.is_neg())
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        with Device() as mode:
            return mode.run(op, args, kwargs or {})

    def data_ptr(self):
        raise RuntimeError("a kernel of the CPU's is given a device's address")

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": DEVICE, **options})


def computed(function, args, kwargs, device=DEVICE):
    """On the data. What it has written to comes back as it was given."""
    given = {id(x.held): x for x in tree_leaves((args, kwargs)) if isinstance(x, Elsewhere)}
    args, kwargs = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs))
    with _disable_current_modes():
        result = function(*args, **{key: "cpu" if key == "device" else each for key, each in kwargs.items()})
        if device != DEVICE:
            return result
        for x in given.values():
            if (x.shape, x.stride(), x.storage_offset()) != (x.held.shape, x.held.stride(), x.held.storage_offset()):
                with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                    x.set_(
                        torch.UntypedStorage(1 << 40, device=DEVICE),
                        x.held.storage_offset(),
                        x.held.shape,
                        x.held.stride(),
                    )
        return tree_map_only(torch.Tensor, lambda x: given[id(x)] if id(x) in given else Elsewhere(x), result)


def stock(op, /, *args, **kwargs):
    base = op.__name__.partition(".")[0].removesuffix("_")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_here = any(isinstance(x, Elsewhere) for x in tensors)
    if is_here and base not in ("copy", "_to_copy", "_has_compatible_shallow_copy_type"):
        indices = set(map(id, args[1])) if base in INDEXING and isinstance(args[0], Elsewhere) else ()
        takes_numbers = torch.Tag.pointwise in op.tags or base in TAKE_NUMBERS
        for x in (x for x in tensors if not isinstance(x, Elsewhere) and id(x) not in indices):
            if x.dim() or not takes_numbers or (x is args[0] and op._schema.is_mutable):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    return computed(op, args, kwargs, args[0].device if base == "copy" else kwargs.get("device") or DEVICE)


class Device(TorchDispatchMode):
    #: Ours, by the name of the overload.
    kernels = {}  # noqa: RUF012

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not (Elsewhere in types or (kwargs.get("device") == DEVICE and not is_about_layout())):
            return op(*args, **kwargs)
        with self:
            return self.run(op, args, kwargs)

    def run(self, op, args, kwargs):
        leaves_device = kwargs.get("device", DEVICE) not in (DEVICE, None)
        kernel = None if leaves_device else self.kernels.get(op.name())
        return (kernel or opened(op) or functools.partial(stock, op))(*args, **kwargs)


@functools.cache
def opened(op):
    """The kernel for all devices of an op that only calls others, which may be ours."""
    from samebits.kernels import routes

    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    calls_ours = op.namespace == "aten" and routes.treatment(routes.base_name(op.name())) != routes.EXACT
    keys = ["CompositeImplicitAutograd"] + ["CompositeExplicitAutograd"] * (calls_ours and not has("CPU"))
    return next((functools.partial(op._op_dk, getattr(torch._C.DispatchKey, key)) for key in keys if has(key)), None)


def is_about_layout():
    """Our kernels work layouts out on true meta tensors."""
    return any(frame.f_code.co_name in ("walk_of", "_form") for frame, _ in traceback.walk_stack(None))


def from_data(make, data, *, device=None, **options):
    """PyTorch would drop the data on the way to the meta device."""
    if isinstance(data, torch.Tensor) or device is None or torch.device(device) != DEVICE:
        return make(data, device=device, **options)
    return make(data, **options).to(DEVICE)


def on_triton(on_cpu, device, args, kwargs):
    from samebits.kernels.cuda.selfcheck import arguments_on

    return computed(on_cpu, *arguments_on(device, args, kwargs))


@contextlib.contextmanager
def routed_as_on_cuda():
    from samebits import torch_internals
    from samebits.kernels import dispatch, routes, table

    found = [route for route in routes.routes() if route.key in ("CPU", "AutogradCPU")]
    for name in torch_internals.ops_with_kernel("CPU"):
        if (base := routes.base_name(name)).removesuffix("_") in table.ON_CUDA or base in table.ON_CUDA:
            found.append(routes.Route(name, "CPU", base if base in table.ON_CUDA else base.removesuffix("_")))
    library = torch.library.Library("aten", "IMPL")
    for name, key, entry in (route for route in found if route.name.startswith("aten::")):
        kernel = dispatch._kernel(routes.Route(name, key.replace("CPU", "CUDA"), entry))
        if key == "CPU":
            table.replaced[name, "CUDA"] = functools.partial(stock, torch_internals.op_named(name))
            Device.kernels[name] = kernel
        else:
            table.replaced[name, "AutogradCUDA"] = table.replaced[name, key]
            library.impl(name, kernel, "AutogradMeta")
    try:
        yield
    finally:
        Device.kernels.clear()
        library._destroy()


def results(function, arguments, stay=lambda x: False):
    """On the CPU again, with the gradients. The tensors that `stay` are not moved."""

    def moved(x):
        own = x.detach().clone() if stay(x) else Elsewhere(x.detach().clone())
        return own.requires_grad_(x.requires_grad)

    torch.manual_seed(0)
    with contextlib.nullcontext() if stay is everything else Device():
        arguments = tree_map_only(torch.Tensor, moved, arguments)
        outputs = [x for x in tree_leaves(function(*arguments)) if isinstance(x, torch.Tensor)]
        inputs = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
        if ends := [x.real.sum() for x in outputs if x.requires_grad]:
            outputs += torch.autograd.grad(ends, inputs, materialize_grads=True)
        return [(isinstance(x, Elsewhere), x.detach().cpu()) for x in outputs]


def everything(x):
    return True


#: Which tensors a program leaves on the CPU.
MIXES = {
    "none": lambda x: False,
    "numbers": lambda x: not x.dim(),
    "indices": lambda x: not (x.is_floating_point() or x.is_complex()),
}


def outcomes_of(function, arguments):
    """Where stock PyTorch's ops take these devices, ours must too, and give the CPU's values on stock's devices."""
    for mix, stay in MIXES.items():
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if all(map(stay, tensors)) or (mix != "none" and not any(map(stay, tensors))):
            continue
        try:
            expected = results(function, arguments, everything)
            places = [place for place, _ in results(function, arguments, stay)]
        except Exception:
            continue
        try:
            with routed_as_on_cuda():
                found = results(function, arguments, stay)
            assert [place for place, _ in found] == places, "a result lies on another device"
            torch.testing.assert_close([x for _, x in found], [x for _, x in expected], equal_nan=True)
        except samebits.NotPortableError:
            continue
        except Exception:
            yield f"with {mix} on the CPU: {traceback.format_exc(-6)[-1500:]}"
        else:
            yield "ok"


def trained(model, inputs, targets):
    """Its weights after two steps. They are made where the inputs lie."""
    model = copy.deepcopy(model).to(inputs.device)
    programs.train(model, inputs, targets, 2)
    return list(model.state_dict().values())


def calls(names, count):
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if (
            torch.float32 in op.supported_dtypes("cpu")
            and op.name in (names or [op.name])
            and not any(x in op.name for x in LEFT_OUT)
        ):
            with contextlib.suppress(samebits.NotPortableError):
                samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
                for each in samples[:: -(-len(samples) // count) or 1]:
                    yield (
                        op.name,
                        lambda x, args, kwargs, op=op: op(x, *args, **kwargs),
                        (each.input, each.args, each.kwargs),
                    )
    logits, labels = torch.randn(4, 5, requires_grad=True), torch.tensor([0, 3, 3, 1])
    yield "labels", lambda x, y: x[torch.arange(4), y], (logits, labels)
    for name in (each for each in programs.SMALL if each in (names or [each]) and "autocast" not in each):
        model, *data = programs.build(name)
        yield name, functools.partial(trained, model), data


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    devices.MAY_USE_TRITON, devices.uses_triton = True, lambda x: isinstance(x, Elsewhere)
    torch.tensor, torch.as_tensor = (functools.partial(from_data, each) for each in (torch.tensor, torch.as_tensor))
    from samebits.kernels import backend

    backend._checking, outcomes = lambda: on_triton, collections.defaultdict(list)
    with samebits.portable():
        for name, function, arguments in calls(options.names, options.samples):
            outcomes[name] += outcomes_of(function, arguments)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
