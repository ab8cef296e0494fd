"""Lowers a program for the `torch` back end, and emits lowered values as the statements of a Python function."""

import ast
import builtins
import itertools
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from mpcompile.backends.common.einsum import NameOf
from mpcompile.backends.common.op_emitters import NAMESPACE, emit_step_leaf, emit_unroll_call, order_step_arguments
from mpcompile.backends.torch import heuristics
from mpcompile.backends.torch.op_emitters import emit_expression, find_nan_safe_values
from mpcompile.backends.torch.passes.fusion_patterns import SELECT_IDIOMS
from mpcompile.backends.torch.passes.norm_patterns import FUSE_NORMS
from mpcompile.backends.torch.passes.peephole import PEEPHOLE
from mpcompile.backends.torch.passes.reinplace import Reinplacer
from mpcompile.diagnostics import Span
from mpcompile.ir import Binding, Program, SourceLocation, Value, make
from mpcompile.ir.traversal import topological_sort
from mpcompile.lowering import FUSE_TOTALS, PRESERVED_OPS, make_lowering_pass, make_segment_matmul_pass
from mpcompile.transforms.pass_manager import run_passes
from mpcompile.transforms.rewriter import Rewriter

RESERVED_NAMES = frozenset({*keyword.kwlist, *vars(builtins), *NAMESPACE, "self", "dtype", "device", "seed"})
_NAME_STEMS = {
    **{op: op for op in ("src", "dst", "ids", "peak", "owner", "segment_index", "parts")},
    **dict.fromkeys(("gather", "gather_rows"), "gathered"),
    **dict.fromkeys(("reduce", "sum_segments", "sum_neighbors", "compute_extremum"), "reduced"),
    **{
        "segment_counts": "count",
        "batch_norm": "norm",
        "contract": "product",
        "argsort": "order",
        "chosen": "selected",
    },
    **{
        "concat": "joined",
        "const": "constant",
        "prefix": "starts",
        "unroll": "states",
        "shift_segment_scores": "scores",
    },
}
"""The stem of the variable name, by op, for a value that the spec does not name."""
_NO_SITE = SourceLocation(Span("", 0, 0, 0, 0))
_PLACEHOLDER = re.compile(r"__(\d+)")


def make_identifier(name: str, used_names: Container[str] = RESERVED_NAMES) -> str:
    """Returns a Python identifier that is close to `name` and not in `used_names`.

    Leading underscores are removed, since Python gives them special meanings.
    """
    name = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name)).lstrip("_")
    name = name if name.isidentifier() else f"v{name}"
    while name in used_names or keyword.iskeyword(name):
        name += "_"
    return name


def lower_for_torch(program: Program) -> tuple[list[Value], dict[Value, str]]:
    """Lowers the optimised `program` to the ops of `TORCH_EMITTERS`. Returns its roots and variable name hints."""
    order = program.instructions
    names = {x: x.attrs["name"] if x.info.is_input else x.op for x in order if x.category == "edges"}
    names |= {binding.value: binding.name for binding in reversed(program.bindings)}
    names |= {
        x: x.op if x.row_domain.info.is_input else f"{names[x.row_domain]}_{x.op}"
        for x in order
        if x.op in ("src", "dst")
    }
    # The names are stored as bindings, which the passes update when they replace a value.
    bindings = (
        Binding(f"num_{name}" if x.category == "edges" else name, "let", x, _NO_SITE) for x, name in names.items()
    )
    passes = [
        make_lowering_pass(preserved_ops=PRESERVED_OPS | {"attend"}),
        FUSE_NORMS,
        FUSE_TOTALS,
        make_segment_matmul_pass(_should_sort_by_type),
        PEEPHOLE,
        SELECT_IDIOMS,
    ]
    program = run_passes(passes, replace(program, bindings=tuple(bindings), locations={}))
    hints = {binding.value: binding.name for binding in reversed(program.bindings)}
    hints |= {make("segment_index", x): f"by_{name}" for x, name in hints.items() if x.type.target}
    return program.roots, hints


def _should_sort_by_type(rewriter: Rewriter, table: Value) -> bool:
    """Returns whether the typed matmul being rewritten, with the weights `table`, should run as one matmul per type."""
    is_large_matrix = len(table.shape) > 1 and table.row_numel >= heuristics.MIN_SEGMENT_MATMUL_WEIGHTS
    return is_large_matrix and rewriter.original not in find_nan_safe_values(rewriter.order)


class _PlaceholderSubstituter(ast.NodeTransformer):
    """Replaces each placeholder `__i` in a syntax tree with `get_replacement(i)`, unless that is None."""

    def __init__(self, get_replacement: Callable[[int], ast.expr | None]) -> None:
        self.get_replacement = get_replacement

    def visit_Name(self, node: ast.Name) -> ast.expr:
        match = _PLACEHOLDER.fullmatch(node.id)
        return (match and self.get_replacement(int(match[1]))) or node


def _parse_expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def _list_placeholders(tree: ast.expr) -> list[int]:
    """Returns the number of each placeholder in `tree`, once per occurrence."""
    names = (_PLACEHOLDER.fullmatch(node.id) for node in ast.walk(tree) if isinstance(node, ast.Name))
    return [int(match[1]) for match in names if match]


def _is_trivial_expression(tree: ast.expr) -> bool:
    """Returns whether `tree` is cheap to repeat: a constant, a name, an attribute or a lookup by string key."""
    if isinstance(tree, ast.Subscript) and isinstance(getattr(tree.slice, "value", None), str):
        tree = tree.value
    while isinstance(tree, ast.Attribute):
        tree = tree.value
    return isinstance(tree, ast.Name | ast.Constant)


class FunctionBody:
    """The statements that compute `roots`. Until variables are named, value i is written as the placeholder `__i`.

    `emit_leaf` returns the expression of an input value, or None. With `nan_safe`, every value gets a NaN-safe
    gradient.
    """

    def __init__(
        self, roots: Sequence[Value], emit_leaf: Callable[[Value], str | None], nan_safe: bool = False
    ) -> None:
        self.order, self.emit_leaf = topological_sort(roots), emit_leaf
        self.positions = {value: i for i, value in enumerate(self.order)}
        self.step_names = {y: f"_step{i or ''}" for i, y in enumerate(x for x in self.order if x.op == "unroll")}
        self.nan_safe_values = set(self.order) if nan_safe else find_nan_safe_values(self.order)
        self.reinplacer = Reinplacer(roots, self.nan_safe_values)
        self.results = [_parse_expression(self._emit_result(root)) for root in roots]
        self.use_counts = Counter(i for tree in self.results for i in _list_placeholders(tree))
        self.trees: dict[int, ast.expr] = {}
        for i in reversed(range(len(self.order))):
            if self.use_counts[i]:
                self.trees[i] = _parse_expression(self._emit_value(self.order[i], self._format_placeholder))
                self.use_counts.update(_list_placeholders(self.trees[i]))

    def _format_placeholder(self, value: Value) -> str:
        return f"__{self.positions[value]}"

    def _emit_result(self, root: Value) -> str:
        """Returns the expression of the result `root`, made contiguous if it may be strided."""
        may_be_strided = root.op in ("spread", "broadcast", "transpose") or len(root.shape) > 1
        return self._format_placeholder(root) + ".contiguous()" * may_be_strided

    def _emit_value(self, y: Value, name_of: NameOf) -> str:
        if y.op == "unroll":
            return emit_unroll_call(y, name_of, self.step_names[y])
        return (
            self.emit_leaf(y)
            or self.reinplacer.emit_inplace(y, name_of)
            or emit_expression(y, name_of, y in self.nan_safe_values)
        )

    def _inline_expressions(self, named: Container[Value]) -> dict[int, ast.expr]:
        """Inlines trivial expressions, and short single-use ones not in `named`. Returns the others by position."""
        inlined: dict[int, ast.expr] = {}
        statements: dict[int, ast.expr] = {}
        for i in sorted(self.trees):
            tree = _PlaceholderSubstituter(inlined.get).visit(self.trees[i])
            is_temporary = self.use_counts[i] == 1 and self.order[i] not in named
            is_short = is_temporary and len(ast.unparse(tree)) <= heuristics.MAX_INLINED_CHARACTERS
            (inlined if is_short or _is_trivial_expression(tree) else statements)[i] = tree
        self.results = [_PlaceholderSubstituter(inlined.get).visit(tree) for tree in self.results]
        return statements

    def _emit_step_function(self, y: Value) -> list[str]:
        """Returns the lines that define the step function of the `unroll` op `y`."""
        slots = [f"x{number}" for number in order_step_arguments(y)]
        lines, [result] = FunctionBody([y.attrs["step"]], emit_step_leaf, y in self.nan_safe_values).emit_statements(
            {}, slots
        )
        return [f"def {self.step_names[y]}({', '.join(slots)}):", *indent_lines([*lines, f"return {result}"]), ""]

    def emit_statements(
        self, hints: Mapping[Value, str], used_names: Iterable[str] = (), release: bool = False
    ) -> tuple[list[str], list[str]]:
        """Returns the statements, and the expression of each root.

        Variables are named after `hints` and avoid `used_names`. With `release`, each tensor is deleted after its last
        use.
        """
        statements = self._inline_expressions(hints)
        last_use = {
            j: i
            for i, tree in [*statements.items(), *((-1, x) for x in self.results)]
            for j in _list_placeholders(tree)
        }
        lines = [line for y in self.step_names for line in self._emit_step_function(y)]
        reserved = RESERVED_NAMES | {*used_names, *self.step_names.values()}
        names: dict[int, str] = {}

        def format_tree(tree: ast.expr) -> str:
            return ast.unparse(
                _PlaceholderSubstituter(lambda j: ast.Name(names[j])).visit(_parse_expression(ast.unparse(tree)))
            )

        live: set[str] = set()
        for i, tree in statements.items():
            dead = {names[j] for j in _list_placeholders(tree) if last_use[j] == i}
            live -= dead
            names[i] = _choose_free_name(hints.get(self.order[i]) or _NAME_STEMS.get(self.order[i].op), reserved, live)
            live.add(names[i])
            lines.append(f"{names[i]} = {format_tree(tree)}")
            if release and dead - live:
                lines.append(f"del {', '.join(sorted(dead - live))}")
        return lines, [format_tree(tree) for tree in self.results]


def _choose_free_name(hint: str | None, reserved: Container[str], live: Container[str]) -> str:
    """Returns a variable name based on `hint` that is neither `reserved` nor `live`."""
    stem = make_identifier(hint) if hint else "t"
    candidates = itertools.chain([stem] if hint else [], (f"{stem}{n}" for n in itertools.count(1)))
    return next(name for name in candidates if name not in reserved and name not in live)


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]
