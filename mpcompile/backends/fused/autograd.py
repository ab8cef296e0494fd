"""Compiles a program to generated kernels and integrates them with PyTorch's autograd.

The whole program is one autograd function. Its gradient is derived in the IR and compiled like any other program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mpcompile import transforms
from mpcompile.backends.fused.target import PlanVariant, Target
from mpcompile.backends.fused.wrapper_codegen import ExecutionPlan, WrapperFunction
from mpcompile.ir import Program, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.domain import find_domains, get_lineage
from mpcompile.ir.structure_requirements import find_structure_requirements
from mpcompile.ir.traversal import PredicateSet, find_dependents, substitute_values, topological_sort
from mpcompile.runtime.dispatch_modes import count_dispatch_modes
from mpcompile.runtime.input_conversion import get_default_compute_type
from mpcompile.runtime.storage import materialize_for_kernels
from mpcompile.runtime.structure import Executable, GraphStructure
from mpcompile.scheduling.accumulators import make_tie_count
from mpcompile.scheduling.dependency_levels import is_fusable
from mpcompile.scheduling.legalize import legalize_values
from mpcompile.scheduling.loop_ir import GLOBAL_SUM_OPS, SEGMENT_REDUCTION_OPS
from mpcompile.scheduling.schedule import SchedulePolicy
from mpcompile.transforms.algebra import strip_reshape
from mpcompile.transforms.stacked_weights import simplify_stacked_weights

Indices = tuple[int, ...]
BuildValues = Callable[[Sequence[Value], PlanVariant], Sequence[Value]]
"""`build_values(grad_leaves, variant)` returns the roots, optimised for the leaves that need gradients and `variant`.
"""


def _make_unaliased_results(
    target: Target,
    variant: PlanVariant,
    values: Sequence[Value],
    skip_global_sums: bool = False,
) -> Sequence[Value]:
    """Returns `values`, legalized for `target`, with copies inserted so that no result aliases another array.

    The caller may therefore write to each result. With `skip_global_sums`, a global sum needs no copy, since it already
    has a buffer of its own.
    """
    copies: list[Value] = []
    for x in legalize_values(values, variant.max_fused_weights):
        is_unaliased = skip_global_sums and strip_reshape(x).op in (*GLOBAL_SUM_OPS, "total_product")
        copies.append(x if is_unaliased else _copy_until_distinct(make("copy", x), copies))
    results: list[Value] = []
    for x in target.legalize_values(copies):
        results.append(_copy_until_distinct(x, results))
    return results


def _copy_until_distinct(x: Value, others: Sequence[Value]) -> Value:
    """Returns `x`, wrapped in as many `copy` ops as it takes not to be a view of any of `others`."""
    while strip_reshape(x) in map(strip_reshape, others):
        x = make("copy", x)
    return x


def _is_matmul_with_bias(x: Value) -> bool:
    x = x.args[0] if x.op == "round_half" else x
    return x.op == "add" and strip_reshape(x.args[0]).op in ("matmul", "gemm") and x.args[1].domain is None


class _FusedFunction:
    """A differentiable function from `leaves` to the values of `build_values`, compiled lazily for each variant."""

    def __init__(
        self,
        target: Target,
        leaves: Sequence[Value],
        build_values: BuildValues,
        derivative_order: int = 0,
        mutable_leaves: Container[Value] = (),
    ):
        """Creates the function. The caller may overwrite the `mutable_leaves` between the forward and backward pass."""
        self.target = target
        self.leaves = leaves
        self.build_values = build_values
        self.derivative_order = derivative_order
        self.mutable_leaves = mutable_leaves
        self.arguments = target.legalize_values(legalize_values(leaves))
        self.get_inference_function = functools.cache(self._compile_inference)
        self.get_training_plan = functools.cache(functools.partial(_TrainingPlan, self))

    def _compile_inference(self, dtype: torch.dtype, variant: PlanVariant) -> WrapperFunction:
        """Returns the compiled function for calls that record no gradient."""
        results = _make_unaliased_results(self.target, variant, self.build_values((), variant))
        return ExecutionPlan(results, self.arguments, SchedulePolicy(variant.is_small_graph)).compile_wrapper(
            self.target, dtype
        )

    def __call__(
        self, structure: GraphStructure, dtype: torch.dtype, variant: PlanVariant, tensors: Sequence[Any]
    ) -> Sequence[torch.Tensor]:
        """Returns the outputs for `tensors`, one for each leaf, and records a backward pass if any needs a gradient."""
        if torch.is_grad_enabled() and (
            grad_leaf_indices := tuple([i for i, x in enumerate(tensors) if x.requires_grad])
        ):
            training = self.get_training_plan(dtype, grad_leaf_indices, variant)
            if training.cloned_leaf_indices:
                tensors = [x.clone() if i in training.cloned_leaf_indices else x for i, x in enumerate(tensors)]
            results: Sequence[torch.Tensor] = _AutogradFunction.apply(training, structure, *tensors)
            return results
        return self.get_inference_function(dtype, variant)(structure, *tensors)


@dataclass(frozen=True)
class _Gradient:
    """The IR of one backward pass: the gradient of each leaf, and the inputs that hold the outputs' cotangents."""

    values: list[Value]
    cotangents: list[Value]
    leaves: set[Value]
    """The leaves that the gradient reads before it is optimised."""


class _TrainingPlan:
    """The compiled forward pass of a function, and its gradient with respect to the leaves at `grad_leaf_indices`."""

    def __init__(
        self, function: _FusedFunction, dtype: torch.dtype, grad_leaf_indices: Indices, variant: PlanVariant
    ) -> None:
        self.function, self.dtype, self.variant, self.target = function, dtype, variant, function.target
        self.always_nan_safe, self.device_type = self.target.has_nan is None, self.target.device.type
        self.outputs = function.build_values([function.leaves[i] for i in grad_leaf_indices], variant)
        order = topological_sort(self.outputs)
        self.grad_leaf_indices = [i for i in grad_leaf_indices if function.leaves[i] in order]
        self.grad_leaves = [function.leaves[i] for i in self.grad_leaf_indices]
        active = find_dependents(order, self.grad_leaves)
        self.differentiable_outputs = tuple(i for i, y in enumerate(self.outputs) if y.dtype == "float" and y in active)
        domains = set(
            topological_sort(self.outputs[i].row_domain for i in self.differentiable_outputs if self.outputs[i].domain)
        )
        self.get_gradient = functools.cache(self._derive_gradient)
        self.get_backward = functools.cache(self._compile_backward)
        self.get_differentiable_backward = functools.cache(self._build_differentiable_backward)
        results = _make_unaliased_results(self.target, variant, self.outputs)
        gradient_roots = self.target.legalize_values(
            legalize_values(
                self.get_gradient(self.differentiable_outputs, self.always_nan_safe).values, variant.max_fused_weights
            )
        )
        self.residuals = self.target.pack_saved(self._select_residuals(results, gradient_roots), dtype)
        gradient_leaves = self.get_gradient(self.differentiable_outputs, self.always_nan_safe).leaves
        self.saved_leaf_indices = [i for i, x in enumerate(function.leaves) if x in gradient_leaves or x.op == "seed"]
        self.cloned_leaf_indices = {
            i
            for i, x in enumerate(function.leaves)
            if x in domains or (x in gradient_leaves and x in function.mutable_leaves)
        }
        """The mutable leaves that the gradient reads, and those from which a second derivative recomputes row counts.
        """
        self.saved_leaf_names = [str(function.leaves[i].attrs.get("name")) for i in self.saved_leaf_indices]
        self.forward = ExecutionPlan(
            [*results, *self.residuals], function.arguments, SchedulePolicy(variant.is_small_graph)
        ).compile_wrapper(self.target, dtype)

    def _select_residuals(self, results: Sequence[Value], gradient_roots: Sequence[Value]) -> list[Value]:
        """Returns the values that the forward pass of `results` saves for computing `gradient_roots`.

        These are the values that the forward pass materialises anyway, and those that are expensive to recompute.
        """
        plan = ExecutionPlan(results, self.function.arguments, SchedulePolicy(self.variant.is_small_graph))

        def is_saved(x: Value) -> bool:
            if x in plan.structure_invariant or x.op_category == "leaf" or x.op == "reshape":
                return False
            if x.op == "matmul" and (self.variant.is_small_graph or x.row_domain.info.is_low_cardinality):
                return True
            if x.op in (*SEGMENT_REDUCTION_OPS, *GLOBAL_SUM_OPS) or x.dtype == "domain":
                return True
            return x.domain is not None and (x in plan.schedule.materialized or not is_fusable(x))

        order = topological_sort(results)
        saved = {x for x in order if is_saved(x)}
        # If a gather reads a matmul plus its bias, the gradient reads that sum too, so the matmul need not be saved.
        gathered = (x.args[0] for x in order if x.op == "gather" and x not in plan.structure_invariant)
        saved.update(filter(_is_matmul_with_bias, gathered))
        saved.update(filter(None, [make_tie_count(x) for x in saved]))
        reached = [x for x in topological_sort(gradient_roots, PredicateSet(saved.__contains__)) if x in saved]
        return list(dict.fromkeys([*reached, *(x.domain for x in reached if x.domain in saved)]))

    def _derive_gradient(self, output_indices: Indices, nan_safe: bool) -> _Gradient:
        """Returns the IR of the backward pass in which the outputs at `output_indices` have cotangents."""
        outputs = [self.outputs[i] for i in output_indices]
        cotangents = [
            make(
                "input",
                *filter(None, [y.domain]),
                name=(self.function.derivative_order, i),
                dtype="float",
                shape=y.shape,
            )
            for i, y in zip(output_indices, outputs, strict=True)
        ]
        values = build_gradients(outputs, cotangents, self.grad_leaves, nan_safe)
        leaves = {x for x in topological_sort(values) if x.op_category == "leaf"}
        return _Gradient(values if nan_safe else transforms.optimize_backward(values, self.outputs), cotangents, leaves)

    def _compile_backward(self, output_indices: Indices, nan_safe: bool) -> WrapperFunction:
        """Returns the compiled backward pass, which takes the saved leaves, the residuals and the cotangents."""
        gradient = self.get_gradient(output_indices, nan_safe)
        cotangents = self.target.legalize_values(legalize_values(gradient.cotangents))
        arguments = [*(self.function.arguments[i] for i in self.saved_leaf_indices), *self.residuals, *cotangents]
        results = _make_unaliased_results(self.target, self.variant, gradient.values, skip_global_sums=True)
        plan = ExecutionPlan(results, arguments, SchedulePolicy(self.variant.is_small_graph, is_backward=True))
        return plan.compile_wrapper(self.target, self.dtype)

    def _build_differentiable_backward(self, output_indices: Indices) -> _FusedFunction:
        """Returns the backward pass as a differentiable function of the saved leaves and the cotangents."""
        gradient = self.get_gradient(output_indices, True)
        leaves = [*(self.function.leaves[i] for i in self.saved_leaf_indices), *gradient.cotangents]
        return _FusedFunction(self.target, leaves, lambda *_: gradient.values, self.function.derivative_order + 1)


def _list_tensor_metadata(tensors: Sequence[torch.Tensor | None]) -> list[object]:
    return [(x.shape, x.dtype, x.device) for x in tensors if x is not None]


class _AutogradFunction(torch.autograd.Function):
    """Runs a `_TrainingPlan` as one node of PyTorch's autograd graph."""

    @staticmethod
    def forward(
        ctx: Any, training: _TrainingPlan, structure: GraphStructure, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        results = training.forward(structure, *tensors)
        outputs, saved = results[: len(training.outputs)], results[len(training.outputs) :]
        ctx.training, ctx.structure = training, structure
        ctx.sizes = {i: x for i, x in enumerate(saved) if isinstance(x, int)}
        saved_tensors = [tensors[i] for i in training.saved_leaf_indices] + [
            None if isinstance(x, int) else x for x in saved
        ]
        ctx.save_for_backward(*saved_tensors)
        ctx.tensor_metadata = _list_tensor_metadata(saved_tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for i, y in enumerate(outputs) if i not in training.differentiable_outputs])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[torch.Tensor | None, ...]:
        training: _TrainingPlan = ctx.training
        if torch.is_autocast_enabled(training.device_type):
            # Under autocast, an extern kernel would pass a tensor of another dtype to the next generated kernel.
            with torch.autocast(training.device_type, enabled=False):
                return _AutogradFunction.backward(ctx, *cotangents)
        if count_dispatch_modes():
            raise RuntimeError(
                "a dispatch mode cannot observe the backward pass of a call that ran outside it; "
                "run the forward pass inside the mode too"
            )
        output_indices = tuple([i for i in training.differentiable_outputs if cotangents[i] is not None])
        grad_outputs = [materialize_for_kernels(cotangents[i], "grad_output") for i in output_indices]
        saved = list(ctx.saved_tensors)
        if _list_tensor_metadata(saved) != ctx.tensor_metadata:
            raise RuntimeError("a tensor changed its shape, type or device between the forward and backward pass")
        leaves = saved[: len(training.saved_leaf_indices)] = list(
            map(materialize_for_kernels, saved, training.saved_leaf_names)
        )
        if torch.is_grad_enabled():
            grad_inputs = training.get_differentiable_backward(output_indices)(
                ctx.structure, training.dtype, training.variant, [*leaves, *grad_outputs]
            )
        else:
            for i, size in ctx.sizes.items():
                saved[len(training.saved_leaf_indices) + i] = size
            grad_inputs = training.get_backward(output_indices, training.always_nan_safe)(
                ctx.structure, *saved, *grad_outputs
            )
            # A NaN may be 0 * NaN from an unselected branch or an isolated node. The NaN-safe backward returns 0 there.
            if (has_nan := training.target.has_nan) and any(map(has_nan, grad_inputs)):
                grad_inputs = training.get_backward(output_indices, True)(ctx.structure, *saved, *grad_outputs)
        results: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        for i, gradient in zip(training.grad_leaf_indices, grad_inputs, strict=True):
            results[2 + i] = gradient
        return tuple(results)


def compile_scan_body(target: Target, body: Value, block_arguments: Sequence[Value]) -> Callable[..., torch.Tensor]:
    """Returns the scan step `body` as a function of the float type and of a tensor for each of `block_arguments`.

    The first block argument must have rows. The function records no gradient.
    """
    domain = b.nodes()
    leaves = [
        make("input", *[domain] * x.num_row_dims, name=f"slot{i}", dtype=x.dtype, shape=x.shape)
        for i, x in enumerate(block_arguments)
    ]
    values = substitute_values([body], {make("lane"): domain, **dict(zip(block_arguments, leaves, strict=True))})
    function = _FusedFunction(target, leaves, lambda *_: values)

    @functools.lru_cache(1)
    def bind_row_count(row_count: int, dtype: torch.dtype) -> WrapperFunction:
        structure = GraphStructure({domain.attrs["name"]: row_count}, {}, {}, 1)
        return functools.partial(function.get_inference_function(dtype, target.select_variant(structure, 0)), structure)

    return lambda dtype, *x: bind_row_count(len(x[0]), dtype)(*x)[0]


def list_leaves(program: Program) -> list[Value]:
    """Returns the value of each tensor that an `Executable` of `program` takes."""
    return [x.value for x in program.inputs if x.value.dtype != "domain"] + [x.value for x in program.parameters]


def build_function(program: Program, target: Target) -> _FusedFunction:
    """Returns the roots of `program` as a function of its tensors, followed by the seed if it needs one."""

    def build_values(grad_leaves: Sequence[Value], variant: PlanVariant) -> Sequence[Value]:
        optimized = transforms.optimize_program(program, trainable=grad_leaves, fuse_attention=variant.fused_attention)
        return simplify_stacked_weights(optimized.roots)

    buffers = {p.value for p in program.parameters if p.update}
    return _FusedFunction(
        target,
        [*list_leaves(program), *[make("seed")] * find_structure_requirements(program).seed],
        build_values,
        mutable_leaves=buffers,
    )


def compile_for_target(program: Program, target: Target) -> Executable:
    """Returns the executable that runs `program` on `target`. The program's mode and defaults must be specialised."""
    function = build_function(program, target)
    first_float_index = next((i for i, x in enumerate(function.leaves) if x.dtype == "float"), None)
    needs_seed = find_structure_requirements(program).seed
    complete_sets = [x for x in find_domains(program.instructions) if x.info.is_complete]
    paired_node_sets = [get_lineage(x.endpoints[0])[-1].attrs["name"] for x in complete_sets]

    def run_program(structure: GraphStructure, seed: int, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        dtype = get_default_compute_type() if first_float_index is None else tensors[first_float_index].dtype
        variant = structure.cache.get(function)
        if variant is None:
            pair_count = (
                max([int(structure.batch[name].bincount().square().sum()) for name in paired_node_sets])
                if paired_node_sets
                else 0
            )
            variant = structure.cache[function] = target.select_variant(structure, pair_count)
        return function(structure, dtype, variant, (*tensors, target.make_seed_tensor(seed)) if needs_seed else tensors)

    return run_program
