"""PyTorch's own operator samples through `from_torch`: python -m tests.pytorch.survey [--samples N] [NAME ...].

An operator passes if every sample that is drawn gives PyTorch's values and gradients. Random, sparse and complex
operators are left out, as are samples that `torch.export` rejects.
"""

import argparse
import collections
import contextlib
import io
import logging
import random
import traceback
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import basalt_compile as bc
from basalt_compile.importers.torch.symbols import array_of

OPERATORS = {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in op_db}
UNINITIALISED = ("empty", "new_empty", "resize")  # whose values are whatever the memory held
IMPRECISE = ("logcumsumexp",)  # PyTorch's float32 gradient is off by 1e-3, so its float64 one is taken
TOLERANCES = {"bfloat16": 5e-2, "float16": 2e-2, "float32": 2e-4, "float64": 1e-6}


class Applied(torch.nn.Module):
    """An operator with one sample's settings. The sample's tensors are the inputs."""

    def __init__(self, operator, sample):
        super().__init__()
        leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

        def apply(tensors):
            given = iter(tensors)
            first, args, kwargs = tree.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
            return operator(first, *args, **kwargs)

        self.apply_to = apply
        self.eval()

    def forward(self, *tensors):
        return self.apply_to(tensors)


@dataclass
class Case:
    module: Applied
    inputs: list
    outputs: list
    seeds: dict  # a gradient for some outputs, by position
    gradients: dict  # and those that some inputs then get


class LeftOutError(Exception):
    pass


class Draws(TorchDispatchMode):
    """Notes whether random numbers are drawn. The generator's state cannot tell, since the samples restore it."""

    seen = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before, result = torch.get_rng_state(), operator(*args, **(kwargs or {}))
        self.seen |= not torch.equal(before, torch.get_rng_state())
        return result


def flat(tree):
    return [
        torch.as_tensor(np.array(x) if isinstance(x, int | float) else x)
        for x in pytree.tree_leaves(tree)
        if x is not None
    ]


def copies(tensors):
    """With the same strides, since some operators look at them."""
    return [x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()) for x in tensors]


def gradients_of(module, inputs, wanted, seeds=None):
    sources = [x.requires_grad_(want) for x, want in zip(copies(inputs), wanted, strict=True)]
    outputs = flat(module(*sources))
    seeds = seeds or {at: torch.randn_like(y) for at, y in enumerate(outputs) if y.requires_grad}
    live = {at: x for at, x in enumerate(sources) if x.requires_grad}
    found = torch.autograd.grad(
        [outputs[at] for at in seeds], [*live.values()], [*seeds.values()], materialize_grads=True
    )
    return seeds, {at: g.to_dense() for at, g in zip(live, found, strict=True)}


def case_of(info, sample, kinks):
    """PyTorch's answers for a sample. With `kinks`, its floats are rounded, to land on ties, bounds and zeros."""
    given = [x for x in pytree.tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)]
    if any(x.layout != torch.strided or x.is_complex() for x in given):
        raise LeftOutError
    module, inputs = Applied(info.op, sample), copies([x.detach() for x in given])
    if kinks:
        inputs = [(x / 2).round() if x.is_floating_point() else x for x in inputs]
    try:
        with Draws() as draws:
            outputs = [y.detach() for y in flat(module(*copies(inputs)))]
    except (RuntimeError, ValueError, AssertionError) as error:
        raise LeftOutError from error
    if draws.seen or any(y.layout != torch.strided or y.is_complex() for y in outputs):
        raise LeftOutError
    if info.name.startswith(UNINITIALISED) or not outputs:
        raise LeftOutError
    with contextlib.suppress(RuntimeError, ValueError):
        wanted = [x.requires_grad for x in given]
        seeds, gradients = gradients_of(module, inputs, wanted)
        if info.name in IMPRECISE:
            exact = gradients_of(module, [x.double() for x in inputs], wanted, seeds)[1]
            gradients = {at: g.to(inputs[at].dtype) for at, g in exact.items()}
        return Case(module, inputs, outputs, seeds, gradients)
    return Case(module, inputs, outputs, {}, {})


def cases_of(name, count, seed=0, kinks=False, dtype=torch.float32):
    """Up to `count` of an operator's samples, drawn at random."""
    info = OPERATORS[name]
    if not info.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(seed)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd and dtype.is_floating_point))
    random.Random(seed).shuffle(samples)
    cases = []
    for sample in samples:
        with contextlib.suppress(LeftOutError):
            cases += [case_of(info, sample, kinks)] if len(cases) < count else []
    return cases


def imported(case):
    try:
        return bc.from_torch(case.module, tuple(case.inputs))
    except bc.UnsupportedError as error:
        if str(error).startswith("PyTorch could not export"):
            raise LeftOutError from error
        raise


class Batch:
    """Many cases in one compiled function."""

    def __init__(self):
        self.feeds, self.results = {}, []

    def add(self, label, case):
        graph = imported(case)
        inputs = [bc.input(f"x{len(self.feeds) + at}", x.shape, x.dtype) for at, x in enumerate(graph.inputs)]
        outputs = graph(*inputs) if inputs else graph.outputs
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        results = [
            (f"{label}: output {at}", y, want) for at, (y, want) in enumerate(zip(outputs, case.outputs, strict=True))
        ]
        if case.seeds:
            total = sum(
                (outputs[at] * bc.constant(array_of(g), outputs[at].dtype)).sum() for at, g in case.seeds.items()
            )
            results += [(f"{label}: gradient {at}", bc.grad(total, inputs[at]), g) for at, g in case.gradients.items()]
        self.feeds |= {x: array_of(value) for x, value in zip(inputs, case.inputs, strict=True)}
        self.results += results

    def computed(self):
        found = bc.compile(list(self.feeds), [y for _, y, _ in self.results])(*self.feeds.values())
        return found if isinstance(found, tuple) else [found]

    def mistakes(self):
        pairs = zip(self.results, self.computed(), strict=True)
        return [
            f"{label}: {problem}"
            for (label, _, want), found in pairs
            if (problem := difference(label, found, array_of(want)))
        ]


def difference(label, found, wanted):
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"{found.dtype}{found.shape} is not {wanted.dtype}{wanted.shape}"
    tolerance = TOLERANCES.get(wanted.dtype.name, 0)
    found, wanted = (x.astype(float) if tolerance else x for x in (found, wanted))
    finite = np.isfinite(wanted)
    scale = np.median(np.abs(wanted[finite]).astype(float)) if finite.any() else 0
    close = np.isclose(found, wanted, tolerance, tolerance * max(scale, 0.5), equal_nan=True)
    if "gradient" in label:  # where PyTorch's is not finite, there is no gradient to agree with
        close |= ~finite
    return (
        "" if close.all() else f"{found[~close][:3]} is not {wanted[~close][:3]}, in {(~close).sum()} of {close.size}"
    )


def verdict(name, count, **options):
    """One of passed, refused, wrong, crashed and left out, and the details."""
    batch, refusal = Batch(), ""
    try:
        for index, case in enumerate(cases_of(name, count, **options)):
            try:
                batch.add(f"sample {index}", case)
            except LeftOutError:
                continue
            except bc.UnsupportedError as error:
                refusal = " ".join(str(error).split())
        if batch.results and (mistakes := batch.mistakes()):
            return "wrong", "; ".join(mistakes[:3])
    except Exception:
        return "crashed", traceback.format_exc(limit=-3)
    return ("refused", refusal) if refusal else ("passed" if batch.results else "left out", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=4, help="how many for each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinks", action="store_true", help="round the inputs")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    counts = collections.Counter()
    for name in options.names:
        with contextlib.redirect_stderr(io.StringIO()):
            settings = {"seed": options.seed, "kinks": options.kinks, "dtype": getattr(torch, options.dtype)}
            outcome, details = verdict(name, options.samples, **settings)
        counts[outcome] += 1
        print(f"{outcome:9}{name}  {details}", flush=True)
    print(dict(counts), f"{counts['passed'] / max(counts.total() - counts['left out'], 1):.1%} pass")


if __name__ == "__main__":
    main()
