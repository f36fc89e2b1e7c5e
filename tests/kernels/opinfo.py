"""Runs PyTorch's OpInfo database under `portable()`, and prints one JSON object with each entry's outcome.

    python opinfo.py [--samples N] [--dtype NAME] [--digests-only] [--part I/N] [NAME ...]

An entry is "ok" if every sample matches stock, forward and backward, and has the same bits on 1 and 3 threads, from
inputs with other strides, and in its in-place and `out=` forms. Its digest serves to compare processors.
"""

import argparse
import contextlib
import itertools
import json
import sys
import traceback
import warnings

import bits
import torch
import xxhash
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits

#: Their results are whatever memory held.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
UNINITIALISED |= {"resize_as_"}
#: Their results are defined by strides, or stock PyTorch itself fails on some strides.
ABOUT_STRIDES = ("as_strided", "view", "resize", "max_unpool", "take_along_dim")
#: Among equal values PyTorch leaves the order open, so only this many results are compared.
TIES_ARE_FREE = {"topk": 1, "mode": 1, "kthvalue": 1, "sort": 1, "msort": 1, "argsort": 0}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
TOLERANCES |= {torch.complex64: 2e-4, torch.complex128: 1e-9}


def in_order(values, vectors=None):
    """The eigenvalues in an order that rounding does not change, and the sizes of the vectors' entries."""
    order = (values.real + values.imag / 7).argsort()
    return values.gather(-1, order), *(
        [] if vectors is None else [vectors.abs().take_along_dim(order[..., None, :], -1)]
    )


def without_signs(u, s, v, transposed=False):
    """Beyond the first min(m, n), singular vectors are any that complete the basis."""
    count = s.shape[-1]
    return u[..., :count].abs(), s, (v.mT if transposed else v)[..., :count].abs()


#: PyTorch leaves signs and order open in these results, so they are compared with stock's in another form.
UP_TO_CONVENTION = {
    "linalg.eig": lambda result: in_order(*result),
    "linalg.eigvals": in_order,
    "linalg.eigh": lambda result: (result[0], result[1].abs()),
    "linalg.svd": lambda result: without_signs(*result, True),
    "svd": lambda result: without_signs(*result),
    # These start from random vectors, and otherwise only the singular values would be compared.
    **dict.fromkeys(("svd_lowrank", "pca_lowrank"), lambda result: result[1]),
}


def full_name(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def tensors(value):
    found = [torch.tensor(x) if isinstance(x, int | float) else x for x in tree_leaves(value)]
    return [x.to_dense() if x.layout != torch.strided else x for x in found if isinstance(x, torch.Tensor)]


def digest(results):
    state = xxhash.xxh3_64()
    for x in results:
        x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        x = x.double().where(x == x, torch.nan) if x.is_floating_point() else x
        state.update(str(x.shape).encode() + x.numpy().tobytes())
    return state.hexdigest()


def copied(x):
    if x.layout != torch.strided:
        return x.detach().clone()
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def restrided(x):
    return copied(x) if x.layout != torch.strided or not x.dim() else bits.restrided(x)


def run(op, sample, copy, backward):
    """The outputs and then the gradients."""
    arguments = tree_map_only(
        torch.Tensor,
        lambda x: copy(x).requires_grad_(backward and x.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    torch.manual_seed(0)
    result = op(arguments[0], *arguments[1], **arguments[2])
    outputs, for_gradient = tensors(result), sample.output_process_fn_grad
    if convention := UP_TO_CONVENTION.get(op.name):
        outputs, for_gradient = tensors(convention(result)), convention
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    ends = [x for x in tensors(for_gradient(result)) if x.requires_grad] if inputs else []
    slopes = [(torch.arange(x.numel()) % 7 - 2).to(x.dtype).view(x.shape) for x in ends]
    gradients = torch.autograd.grad(ends, inputs, slopes, materialize_grads=True) if ends else []
    return [x.detach() for x in outputs + tensors(gradients)]


def is_random(op, sample):
    """OpInfo seeds some ops itself and restores the generator afterwards, so look at what they call."""
    with torch.autograd.profiler.profile() as profile:
        run(op, sample, copied, False)
    random = ("bernoulli_", "uniform_", "normal", "exponential_", "cauchy_", "geometric_", "multinomial", "rrelu")
    return any(name in event.name for event in profile.function_events for name in random)


def all_results(op, samples, copy, backward, threads):
    torch.set_num_threads(threads)
    return [run(op, sample, copy, backward) for sample in samples]


def check_close(op, sample, results, expected, dtype, backward):
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected], "shapes or dtypes differ"
    count = TIES_ARE_FREE.get(op.name) if dtype.itemsize < 4 or op.name in ("mode", "topk") else None
    # Stock's gradient of hardsigmoid has a float32 sixth in it, even in float64.
    tolerance = max(TOLERANCES[dtype], 1e-7 if op.name.endswith("hardsigmoid") else 0)
    problem = mismatch(results[:count], expected[:count], tolerance)
    if problem and not is_random(op, sample):
        # Where terms cancel, it may be stock that is off. Float64 decides.
        wide = run(op, sample, lambda x: x.detach().double() if x.dtype is dtype else copied(x), backward)
        narrowed = [x.to(like.dtype) for x, like in zip(wide, results, strict=True)]
        assert not mismatch(results, narrowed, tolerance), f"{sample.summary()}\n{problem}"


def mismatch(results, expected, tolerance):
    for ours, stock in zip(results, expected, strict=True):
        parts = torch.view_as_real(stock.resolve_conj()) if stock.is_complex() else stock
        sizes = parts.nan_to_num(0, 0, 0).abs() if parts.is_floating_point() else torch.zeros(0)
        allowance = tolerance / 2 * max(1, sizes.max().item() if sizes.numel() else 0)
        try:
            torch.testing.assert_close(ours, stock, rtol=tolerance, atol=allowance, equal_nan=True)
        except AssertionError as error:
            return str(error)
    return None


def other_forms(op, sample):
    """The results of the in-place and `out=` forms, where this sample has them, each beside the plain result."""
    first, args, kwargs = tree_map_only(torch.Tensor, copied, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    plain = op(first, *args, **kwargs)
    if not isinstance(plain, torch.Tensor) or plain.layout != torch.strided or op.name in UNINITIALISED:
        return
    torch.manual_seed(0)
    if op.supports_out:
        yield plain, op(first, *args, **kwargs, out=plain.new_empty(0))
    if (
        op.inplace_variant
        and isinstance(first, torch.Tensor)
        and (first.shape, first.dtype) == (plain.shape, plain.dtype)
    ):
        yield plain.clone(), op.inplace_variant(first.clone(), *args, **kwargs)


def agreeing_forms(op, samples):
    """The samples on which stock PyTorch's forms agree."""
    for sample in samples:
        with contextlib.suppress(Exception):
            if all(digest([a]) == digest([b]) for a, b in other_forms(op, sample)):
                yield sample


def check_entry(op, dtype, count, digests_only):
    backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    with samebits.portable(strict=False):  # So that the inputs are the same on every instruction set.
        given = list(op.sample_inputs("cpu", dtype, requires_grad=backward))
    samples, expected = [], []
    for sample in given[:: -(-len(given) // count) or 1]:
        with contextlib.suppress(Exception):
            expected += all_results(op, [sample], copied, backward, 1)
            samples.append(sample)
    if not samples:
        return {"outcome": "unavailable", "detail": "stock PyTorch runs none of its samples"}
    variations = {"threads": (copied, backward, 3), "strides": (restrided, backward, 3)}
    if any(word in op.name for word in ABOUT_STRIDES):
        del variations["strides"]
    with_forms = [] if digests_only else list(agreeing_forms(op, samples))
    with samebits.portable():
        results = all_results(op, samples, copied, backward, 1)
        if op.name in UNINITIALISED:
            return {"outcome": "ok", "digest": ""}
        for name, variation in {} if digests_only else variations.items():
            for sample, ours, other in zip(samples, results, all_results(op, samples, *variation), strict=True):
                assert digest(ours) == digest(other), f"the bits depend on the {name}: {sample.summary()}"
        for sample in with_forms:
            assert all(digest([a]) == digest([b]) for a, b in other_forms(op, sample)), (
                f"forms differ: {sample.summary()}"
            )
    for sample, ours, stock in [] if digests_only else zip(samples, results, expected, strict=True):
        check_close(op, sample, ours, stock, dtype, backward)
    return {"outcome": "ok", "digest": digest(itertools.chain(*results))}


def outcome_of(*arguments):
    try:
        return check_entry(*arguments)
    except samebits.NotPortableError as error:
        return {"outcome": "refused", "detail": str(error).splitlines()[0]}
    except Exception:
        return {"outcome": "wrong", "detail": traceback.format_exc(-2)[:1500]}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=10**6)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--digests-only", action="store_true")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, (part, parts) = getattr(torch, options.dtype), map(int, options.part.split("/"))
    ops = [
        op for op in op_db if dtype in op.supported_dtypes("cpu") and (not options.names or op.name in options.names)
    ]
    outcomes = {}
    for op in itertools.islice(ops, part, None, parts):
        print(full_name(op), file=sys.stderr)  # In case of a crash.
        outcomes[full_name(op)] = outcome_of(op, dtype, options.samples, options.digests_only)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
