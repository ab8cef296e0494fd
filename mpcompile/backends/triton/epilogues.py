"""Fuses the row-wise computation that first reads a `gemm` into that matmul's kernel, as its epilogue."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace

from mpcompile.backends.triton import heuristics
from mpcompile.backends.triton.blocks import get_padded_numel
from mpcompile.backends.triton.precision import MIN_TILE_SIZE
from mpcompile.ir import Value
from mpcompile.ir.traversal import PredicateSet, find_users, topological_sort
from mpcompile.scheduling.loop_ir import TILED_OPS, Kernel, get_row_operands
from mpcompile.scheduling.schedule import Step
from mpcompile.transforms.algebra import strip_reshape

_SEPARABLE_OPS = ("reshape", "broadcast", "spread", "gather", "ids", "count", "index", "total")


@dataclass
class FusedGemm:
    """One or more `gemm`s and the epilogue that runs in the same kernel."""

    products: Sequence[Value]
    """The `gemm`s that share an accumulator, since their only use is to be added together."""
    epilogue: Kernel
    """Its outputs include the last of `products`, which holds their sum and is dropped if nothing reads it."""
    is_separable: bool = True
    """Whether the epilogue can run on each tile of columns independently."""


def _get_backward_slice(kernel: Kernel) -> list[Value]:
    """Returns every value that `kernel` computes, for its rows and in its loops."""
    return kernel.compute_backward_slice([*kernel.row_roots, *(x for loop in kernel.loops for x in loop.element_roots)])


def _list_reads(step: Step) -> list[Value]:
    """Returns the materialised values that `step` reads, without their reshapes."""
    if isinstance(step, Value):
        return [] if step.op == "reshape" else [strip_reshape(x) for x in step.args]
    return [strip_reshape(x) for y in _get_backward_slice(step) for x in y.args if x in step.materialized]


def _is_separable(backward_slice: Iterable[Value], output: Value, width: int, materialized: Container[Value]) -> bool:
    """Returns whether `output` and its `backward_slice` can be computed independently for each of `width` columns.

    Every value must have at most one axis longer than 1, of size `width`, unless it is only loaded and reshaped.
    """

    def has_only_column_axis(x: Value) -> bool:
        """Returns whether the only axis of `x` that is longer than 1, if any, has the size `width`."""
        return [n for n in x.shape if n != 1] in ([], [width])

    def is_separable_op(x: Value) -> bool:
        if x.op == "gather" or (x.op == "reshape" and (x.args[0] in materialized or x.args[0].op == "gather")):
            return True
        return (x.op_category == "element" or x.op in _SEPARABLE_OPS) and all(
            map(has_only_column_axis, (x, *get_row_operands(x)))
        )

    return output.row_numel == width and has_only_column_axis(output) and all(map(is_separable_op, backward_slice))


class _EpilogueFuser:
    def __init__(self, steps: Sequence[Step], roots: Sequence[Value]) -> None:
        self.steps: list[Step | FusedGemm] = []
        self.pending: list[Value] = []
        """The `gemm`s that no step has read yet."""
        self.absorbed: set[Value] = set()
        reads = [_list_reads(step) for step in steps]
        self.reader_counts: dict[Value, int] = defaultdict(int)
        for values in [*reads, [strip_reshape(x) for x in roots]]:
            for x in set(values):
                self.reader_counts[x] += 1
        for step, values in zip(steps, reads, strict=True):
            products = [x for x in self.pending if x in values]
            if isinstance(step, Kernel):
                step = self._fuse_into(step, products)
            else:
                self._add_unfused(products)
            if isinstance(step, Value) and step.op == "gemm":
                self.pending.append(step)
            elif isinstance(step, Value) or step.results:
                self.steps.append(step)
        self._add_unfused(list(self.pending))

    def _add_fused(self, fused: FusedGemm) -> None:
        self.steps.append(fused)
        self.absorbed.update(fused.products[:-1])
        self.pending = [x for x in self.pending if x not in fused.products]

    def _add_unfused(self, products: Iterable[Value]) -> None:
        for x in products:
            self._add_fused(FusedGemm([x], Kernel(x.row_domain, [x], (), row_outputs=[x])))

    def _group_summands(self, kernel: Kernel, products: Collection[Value]) -> list[list[Value]]:
        """Groups the `products` that only `kernel` reads, and only through one tree of additions."""
        consumers, groups = find_users(_get_backward_slice(kernel)), defaultdict(list)
        for product in products:
            root = product
            while self.reader_counts[product] == 1 and len(consumers.get(root, ())) == 1 and root not in kernel.results:
                [user] = consumers[root]
                if (
                    user.op not in ("add", "reshape", "round_half")
                    or user.row_numel != root.row_numel
                    or user.args.count(root) > 1
                ):
                    break
                root = user
            groups[root, product.shape].append(product)
        return list(groups.values())

    def _fuse_into(self, kernel: Kernel, products: Sequence[Value]) -> Kernel:
        """Adds a `FusedGemm` for `products`, with outputs of `kernel` as epilogues.

        Returns the remainder of `kernel`.
        """
        materialized = kernel.materialized
        kernel = replace(kernel, materialized=PredicateSet(lambda x: x in materialized and x.op != "reshape"))
        gathered = {strip_reshape(x.args[0]) for x in _get_backward_slice(kernel) if x.op == "gather"}
        fusable = [x for x in products if x.shape[0] == 1 and len(x.args) == 2 and x not in gathered]
        self._add_unfused([x for x in products if x not in fusable])
        for group in self._group_summands(kernel, fusable):
            fused = self._build_epilogue(kernel, group)
            self._add_fused(fused)
            kernel = replace(kernel, row_outputs=[x for x in kernel.row_outputs if x not in fused.epilogue.row_outputs])
        return kernel

    def _build_epilogue(self, kernel: Kernel, products: Sequence[Value]) -> FusedGemm:
        """Returns the `FusedGemm` of `products`, whose epilogue has every output of `kernel` that can be fused."""
        width, outputs, is_separable = products[0].row_numel, [], True
        fits_whole_rows = MIN_TILE_SIZE <= get_padded_numel((width,)) <= heuristics.MAX_UNTILED_WIDTH
        for output in () if kernel.loops else kernel.row_outputs:
            order = topological_sort([output], kernel.materialized, get_row_operands)
            if not set(products).intersection(order):
                continue
            backward_slice = [x for x in order if x not in kernel.materialized]
            separable = _is_separable(backward_slice, output, width, kernel.materialized)
            fits_one_tile = fits_whole_rows and all(
                x.op not in TILED_OPS and get_padded_numel(x.shape) <= get_padded_numel((width,))
                for x in backward_slice
            )
            if (separable or fits_one_tile) and not any(x in self.pending and x not in products for x in order):
                outputs.append(output)
                is_separable &= separable
        epilogue = Kernel(products[0].row_domain, kernel.materialized, (), row_outputs=[products[-1], *outputs])
        return FusedGemm(products, epilogue, is_separable)


def fuse_epilogues(steps: Sequence[Step], roots: Sequence[Value]) -> tuple[list[Step | FusedGemm], set[Value]]:
    """Returns `steps` with each `gemm` in a `FusedGemm` just before its first reader, and the absorbed products."""
    fuser = _EpilogueFuser(steps, roots)
    return fuser.steps, fuser.absorbed
