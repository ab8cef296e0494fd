"""The target-independent optimisation pipeline that every back end runs first."""

from collections.abc import Collection, Sequence
from functools import partial

from mpcompile.ir import OPS, Program, Value
from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.domain import find_domains
from mpcompile.ir.stages import CORE, OPTIMIZED
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.variables import remove_variables
from mpcompile.transforms import attention, folds, hoist, linear, simplify, square_roots
from mpcompile.transforms.non_finite import propagate_non_finite
from mpcompile.transforms.pass_manager import (
    Condition,
    Pass,
    has_any_op,
    make_rewrite_pass,
    make_value_pass,
    run_passes,
    run_passes_on_values,
)
from mpcompile.transforms.rewriter import GreedyRewriter
from mpcompile.transforms.ties import resolve_ties

RULES = (*simplify.RULES, *folds.RULES, *hoist.RULES, *linear.RULES)
ATTENTION_RULES = (*simplify.RULES, hoist.hoist_through_gather, attention.fuse_dense_attention)


def _make_decomposition_pass(op_names: Sequence[str], condition: Condition | None = None) -> Pass:
    decompose = partial(decompose_ops, should_decompose=lambda value: value.op in op_names)
    return make_value_pass(f"decompose-{'-'.join(op_names)}", OPTIMIZED, decompose, condition)


def _has_complete_edge_set(values: Sequence[Value]) -> bool:
    return any(x.info.is_complete for x in find_domains(values))


def optimize_program(
    program: Program,
    nan_safe: bool = False,
    trainable: Collection[Value] = (),
    fuse_attention: bool = True,
    move_linear_maps: bool = True,
) -> Program:
    """Returns an optimised equivalent of `program` without `grad` ops. `program` must be specialised to one mode.

    Results differ only where floats differ from real numbers: see `resolve_ties` and `propagate_non_finite`.

    `nan_safe` is for back ends that use PyTorch's autograd: computation is hoisted to nodes only if a NaN at a node
    without edges cannot reach a gradient. `trainable` holds the inputs and parameters that require gradients.
    `fuse_attention` enables the `attend` op. Without `move_linear_maps`, no linear map is split or moved across a sum,
    which leaves fewer and larger ops.
    """

    def should_fuse_attention(current: Program) -> bool:
        order = current.instructions if fuse_attention else []
        # PyTorch's gradient of fused attention turns a zero cotangent times NaN into NaN, which `where` forbids.
        behind_where = topological_sort(arg for x in order if x.op == "where" for arg in x.args[1:]) if nan_safe else []
        return _has_complete_edge_set(order) and not _has_complete_edge_set(behind_where)

    rules = [rule for rule in RULES if move_linear_maps or rule not in linear.RULES]
    points = {port.value for port in program.inputs if port.geometric_type == "point"}
    passes = [
        make_rewrite_pass("cancel-squared-roots", CORE, square_roots.RULES, condition=has_any_op("sqrt", "abs")),
        Pass("propagate-non-finite", OPTIMIZED, propagate_non_finite),
        Pass("resolve-ties", OPTIMIZED, resolve_ties),
        _make_decomposition_pass(["grad"], has_any_op("grad")),
        make_value_pass("remove-variables", OPTIMIZED, remove_variables, has_any_op("variable")),
        _make_decomposition_pass(["dropout"], should_fuse_attention),
        make_rewrite_pass(
            "fuse-attention", OPTIMIZED, ATTENTION_RULES, GreedyRewriter, should_fuse_attention, nan_safe=nan_safe
        ),
        # These composite ops hide sums and products from the rules.
        _make_decomposition_pass(["mean", "softmax", "dropout"]),
        make_rewrite_pass(
            "optimize", OPTIMIZED, rules, GreedyRewriter, nan_safe=nan_safe, points=points, trainable=trainable
        ),
    ]
    return run_passes(passes, program)


def optimize_backward(gradients: Sequence[Value], forward_values: Sequence[Value]) -> list[Value]:
    """Returns `gradients` optimised, leaving `forward_values` and their transitive operands unchanged.

    The gradient of a `max` finds the argmax by recomputing its operand, which must therefore round as in the forward
    pass. The gradients use the decomposed forms of ops without a VJP rule. Those forms are frozen too, or they would no
    longer match the saved values.
    """
    written_out = decompose_ops(forward_values, lambda value: OPS[value.op].vjp_rule is None)
    frozen = topological_sort([*forward_values, *written_out.values()])
    passes = [make_rewrite_pass("optimize-backward", OPTIMIZED, RULES, GreedyRewriter, frozen=frozen)]
    return run_passes_on_values(passes, gradients)
