"""Calls the kernels of a fuzzed spec with unusual and invalid tensors: `python -m tests.fuzz --misuse`.

A call with equal tensors in other memory layouts must give the interpreter's results. A call whose tensors are
corrupted before the forward or the backward pass, or are written concurrently by another thread, may also raise an
error. All calls run with guard pages.
"""

import contextlib
import random
import re
import threading

import numpy as np
import torch

from mpcompile import Graph
from tests.fuzz.compare import DEGENERATE_GRAPHS, GRAPHS, LARGER_GRAPHS, TOLERANCES, ReferenceRun, assert_close_scaled

CALL_COUNT = 24
EXPECTED_ERRORS = (TypeError, ValueError, IndexError, RuntimeError)
LOCATION_PATTERN = re.compile(r"`[\w.]+`|\w\[[\d:, ]+\] is|:\d+:\d+:")


def _make_strided(x):
    """Returns a non-contiguous tensor that equals `x`."""
    return torch.stack([x, x], -1)[..., 1]


LAYOUT_VARIANTS = (
    lambda x: x,
    _make_strided,
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: x if x.is_floating_point() else x.int(),
    lambda x: torch._neg_view(-x),
)
"""Functions that return an equal tensor, with other strides, offset, index dtype or negation flag."""


def _overwrite_elements(x, rng):
    """Overwrites random elements of `x` with an edge-case value, through NumPy so that autograd does not detect it."""
    array = np.from_dlpack(x.detach())
    bad_values = (
        (0.0, 0.1, np.nan, np.inf, -np.inf, 1e30) if x.is_floating_point() else (0, 1, 2, -1, 77, 2**31 - 1, -(2**31))
    )
    array[np.random.default_rng(rng.getrandbits(32)).random(array.shape) < rng.choice((0.1, 1))] = rng.choice(
        bad_values
    )


def _choose_other_shape(x, rng):
    shape = list(x.shape) or [1]
    shape[rng.randrange(len(shape))] = rng.choice((0, 1, max(shape) + 1))
    return rng.choice((shape, shape, [1, *x.shape], x.shape[1:]))


def _replace_data(x, other):
    x.data = other


CORRUPTIONS = (
    *[_overwrite_elements] * 4,
    lambda x, rng: x.requires_grad_(False).resize_(_choose_other_shape(x, rng)).zero_(),
    lambda x, rng: x.requires_grad_(False).set_(x.new_zeros(_choose_other_shape(x, rng))),
    lambda x, rng: _replace_data(x, x.new_zeros(_choose_other_shape(x, rng))),
    lambda x, rng: _replace_data(x, x.detach().to(torch.float16 if x.is_floating_point() else torch.int8)),
    lambda x, rng: _replace_data(x, x.new_ones(()).expand(x.shape)),
    lambda x, rng: _replace_data(x, _make_strided(x.detach())),
    lambda x, rng: x.untyped_storage().resize_(0),
    lambda x, rng: x.untyped_storage().resize_(x.nbytes // 2),
)
"""Functions that change the data, shape, dtype, strides or storage of a tensor in place."""
COTANGENTS = (
    torch.ones_like,
    lambda y: y.new_ones(()).expand(y.shape),
    lambda y: torch.full_like(y, torch.nan),
    lambda y: torch._efficientzerotensor(y.shape, dtype=y.dtype),
)


class Call:
    """The arguments and weights of one call, as newly allocated tensors in random layouts."""

    def __init__(self, case, reference, rng):
        self.case, self.reference, self.rng = case, reference, rng
        dtype, self.arguments = case.settings.dtype, dict(reference.arguments)
        self.tensors = {name: torch.tensor(x) for name, x in self.arguments.items() if isinstance(x, np.ndarray)}
        for name, x in self.tensors.items():
            x = rng.choice(LAYOUT_VARIANTS)(x.to(dtype) if x.is_floating_point() else x)
            self.tensors[name] = self.arguments[name] = x.detach().requires_grad_(name in reference.leaves)
        self.sources = [self.tensors[name] for name in reference.leaves]
        if "edge_index" in self.arguments and rng.random() < 0.4:
            self.arguments["edge_index"] = Graph(self.arguments["edge_index"], reference.feed.num_nodes["node"])

    def corrupt_tensor(self):
        """Applies a random entry of `CORRUPTIONS` to a random argument or weight."""
        names = self.rng.choice([list(self.tensors), [x for x in self.tensors if x not in self.case.weights]])
        # PyTorch itself rejects some changes.
        with contextlib.suppress(RuntimeError, ValueError, BufferError), torch.no_grad():
            self.rng.choice(CORRUPTIONS)(self.tensors[self.rng.choice(names)], self.rng)

    @contextlib.contextmanager
    def write_concurrently(self):
        """Runs a thread that repeatedly overwrites and restores the arguments within the context."""
        done, seed = threading.Event(), self.rng.random()
        targets = [x for name, x in self.tensors.items() if name not in self.case.weights and not x.is_neg()]

        def write():
            rng = random.Random(seed)
            arrays = [(x, np.from_dlpack(x.detach()).copy()) for x in targets]
            while arrays and not done.is_set():
                x, original = rng.choice(arrays)
                _overwrite_elements(x, rng)
                done.wait(1e-5)
                np.from_dlpack(x.detach())[...] = original

        thread = threading.Thread(target=write)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def run_forward(self):
        arguments = dict(self.arguments)
        state = {key: arguments.pop(key) for key in self.case.weights}
        torch.default_generator.manual_seed(self.case.seed)
        outputs = torch.func.functional_call(self.case.model, state, (), arguments)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    def run_backward(self, outputs):
        for order in range(max(1, self.case.settings.derivative_order), 0, -1):
            outputs = [y for y in outputs if y is not None and y.requires_grad]
            sources = [x for x in self.sources if x.requires_grad]
            if outputs and sources:
                cotangents = [self.rng.choice(COTANGENTS)(y) for y in outputs]
                outputs = torch.autograd.grad(outputs, sources, cotangents, create_graph=order > 1, allow_unused=True)


def check_layout_variants(call):
    """Asserts that the uncorrupted `call` gives the interpreter's outputs, and runs its backward pass."""
    outputs = call.run_forward()
    for y, (name, expected) in zip(outputs, call.reference.outputs.items(), strict=True):
        assert_close_scaled(y, expected, TOLERANCES[call.case.settings.dtype][0], name)
    call.run_backward(outputs)


def check_corruption_before_forward(call):
    """Corrupts a tensor of `call`, and asserts that the call succeeds or raises an error that names its cause."""
    call.corrupt_tensor()
    # Gradients for a different set of tensors would only cause another compilation.
    with torch.set_grad_enabled(all(x.requires_grad for x in call.sources)):
        try:
            outputs = call.run_forward()
        except EXPECTED_ERRORS as error:
            assert LOCATION_PATTERN.search(str(error)), f"an error that names no argument: {error!r}"
            return
    call.run_backward(outputs)


def check_corruption_before_backward(call):
    """Corrupts a tensor of `call` after the forward pass. The backward pass may raise only `EXPECTED_ERRORS`."""
    outputs = call.run_forward()
    call.corrupt_tensor()
    with contextlib.suppress(*EXPECTED_ERRORS):
        call.run_backward(outputs)


def check_concurrent_writes(call):
    """Runs `call` while another thread writes its arguments. It may raise only `EXPECTED_ERRORS`."""
    with call.write_concurrently():
        for _ in range(3):
            with contextlib.suppress(*EXPECTED_ERRORS):
                call.run_backward(call.run_forward())


def check_misuse(case):
    """Runs `CALL_COUNT` randomly chosen checks of this module on the kernels of `case`."""
    rng, generator = random.Random(case.seed), np.random.default_rng(case.seed)
    feeds = [case.sample_inputs(graphs, generator) for graphs in (GRAPHS, DEGENERATE_GRAPHS, LARGER_GRAPHS)]
    references = [ReferenceRun(case.program, feed, case.seed) for feed in feeds]
    with case.use_kernels():
        for call_index in range(CALL_COUNT):
            check_call = rng.choices(
                (
                    check_layout_variants,
                    check_corruption_before_forward,
                    check_corruption_before_backward,
                    check_concurrent_writes,
                ),
                (2, 5, 5, 1),
            )[0]
            try:
                check_call(Call(case, rng.choice(references[:1] + references), rng))
            except Exception as error:
                error.add_note(f"in call {call_index}, {check_call.__name__}, of seed {case.seed}, {case.settings}")
                raise
