"""Computes values without a domain element by element, inside each kernel that reads them.

A launch costs more than any such arithmetic, so weights are sliced, concatenated and combined as they are loaded.
"""

import math
from collections.abc import Callable, Sequence

from mpcompile.backends.triton.arithmetic import get_expression_template
from mpcompile.backends.triton.blocks import emit_scalar, get_dense_strides
from mpcompile.backends.triton.source_builder import Section, Source
from mpcompile.backends.triton.task import Host, Task
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.value import Shape
from mpcompile.scheduling.dependency_levels import is_literal

Coordinates = tuple[str, ...]
"""For each axis, the variable that holds a block of coordinates."""
VIEW_OPS = ("reshape", "transpose", "broadcast", "slice")
_ELEMENTS_PER_PROGRAM, _WARPS = 512, 4


def is_inline(x: Value) -> bool:
    """Returns whether `x` is a value without a domain that kernels compute instead of loading it."""
    is_simple = x.op_category == "element" or x.op in (*VIEW_OPS, "concat", "size") or is_literal(x)
    return is_simple and x.domain is None and x.dtype != "domain"


class UniformEmitter:
    """Emits elements of values without a domain, as blocks of the shape `dims`.

    A coordinate may be out of range, and the element is then undefined.
    """

    def __init__(self, code: Section, dims: str) -> None:
        self.code, self.source, self.dims = code, code.source, dims
        self.names: dict[str, str] = {}
        self.cache: dict[tuple[Value, Coordinates], str] = {}

    def _emit_assignment(self, expression: str) -> str:
        """Returns a variable that holds `expression`, and reuses the variable of an equal expression."""
        if expression not in self.names:
            self.names[expression] = self.code.emit_assignment(expression)
        return self.names[expression]

    def emit_broadcast(self, expression: str) -> str:
        return self._emit_assignment(f"tl.broadcast_to({expression}, {self.dims})")

    @property
    def zero(self) -> str:
        return self._emit_assignment(f"tl.full({self.dims}, 0, tl.int32)")

    def _ravel_index(self, index: Coordinates, shape: Shape) -> str:
        """Returns a variable with the row-major offsets of the coordinates `index` in `shape`."""
        wide = ".to(tl.int64)" * (math.prod(shape) >= 2**31)
        terms = [
            f"{x}{wide} * {stride}"
            for x, n, stride in zip(index, shape, get_dense_strides(shape), strict=True)
            if n > 1
        ]
        return self._emit_assignment(" + ".join(terms)) if terms else self.zero

    def unravel_index(self, flat: str, shape: Shape) -> Coordinates:
        """Returns the coordinates in `shape` of the row-major offsets `flat`."""
        steps = zip(shape, get_dense_strides(shape), strict=True)
        return tuple(self._emit_assignment(f"{flat} // {stride} % {n}") if n > 1 else self.zero for n, stride in steps)

    def _map_reshape(self, y: Value, index: Coordinates) -> list[Coordinates]:
        """Returns the coordinates in the operand of the reshape `y` of its elements at `index`."""
        shape = y.args[0].shape
        if [n for n in shape if n > 1] != [n for n in y.shape if n > 1]:
            return [self.unravel_index(self._ravel_index(index, y.shape), shape)]
        non_unit = (x for x, n in zip(index, y.shape, strict=True) if n > 1)
        return [tuple(next(non_unit) if n > 1 else self.zero for n in shape)]

    def _shift_coordinates(self, index: Coordinates, axis: int, offset: int) -> Coordinates:
        return tuple(
            self._emit_assignment(f"{x} + {offset}") if i == axis and offset else x for i, x in enumerate(index)
        )

    def _map_broadcast(self, y: Value, index: Coordinates) -> list[Coordinates]:
        """Returns the coordinates in each operand of `y` that broadcast to its elements at `index`."""
        tails = (zip(index[len(index) - len(x.shape) :], x.shape, strict=True) for x in y.args)
        return [tuple(x if n > 1 else self.zero for x, n in tail) for tail in tails]

    def _list_reads(self, y: Value, index: Coordinates) -> list[tuple[Value, Coordinates]]:
        """Returns each operand and its coordinates that the elements of `y` at `index` are computed from."""
        if not (is_inline(y) and y.row_numel) or y.op == "size":
            return []
        return list(zip(y.args, _COORDINATE_MAPS.get(y.op, UniformEmitter._map_broadcast)(self, y, index), strict=True))

    def _load_elements(self, x: Value, index: Coordinates) -> str:
        masks = [f"({i} >= 0) & ({i} < {n})" for i, n in zip(index, x.shape, strict=True) if n > 1]
        address = f"{self.source.get_argument(x)} + {self._ravel_index(index, x.shape)}"
        loaded = f"tl.load({address}, {' & '.join(masks)}, 0)" if masks else f"tl.load({address})"
        return self._emit_assignment(loaded + self.source.load_conversions[x.dtype])

    def _compute_elements(self, y: Value, index: Coordinates, operands: Sequence[str]) -> str:
        """Returns a variable with the elements of `y` at `index`, from the variables `operands` of its reads."""
        if not y.row_numel or is_literal(y):
            return self.emit_broadcast(
                emit_scalar(self.source, b.get_const_array(y).item() if y.row_numel else 0, y.dtype)
            )
        if not is_inline(y):
            return self._load_elements(y, index)
        if y.op == "size":
            return self._emit_assignment(f"tl.full({self.dims}, 0, tl.int64) + {self.source.get_argument(y.args[0])}")
        if y.op == "concat":
            joined = operands[0]
            for part, (start, _) in zip(operands[1:], get_concat_bounds(y)[1:], strict=True):
                joined = self._emit_assignment(f"tl.where({index[y.attrs['axis']]} < {start}, {joined}, {part})")
            return joined
        if y.op in (*VIEW_OPS, "copy", "detach"):
            return operands[0]
        return self._emit_assignment(
            get_expression_template(y).format(*operands, type=self.source.types[y.dtype], dims=self.dims)
        )

    def emit_elements(self, x: Value, index: Coordinates) -> str:
        """Returns a variable with the elements of `x` at the coordinates `index`, and emits all that they depend on."""
        stack = [(x, index)]
        while stack:
            reads = self._list_reads(*stack[-1])
            if missing := [read for read in reads if read not in self.cache]:
                stack += missing
            else:
                result = self._compute_elements(*stack[-1], [self.cache[read] for read in reads])
                self.cache[stack.pop()] = result
        return self.cache[x, index]


_COORDINATE_MAPS: dict[str, Callable[[UniformEmitter, Value, Coordinates], list[Coordinates]]] = {
    "reshape": UniformEmitter._map_reshape,
    "transpose": lambda _, y, index: [tuple(index[y.attrs["axes"].index(axis)] for axis in range(len(index)))],
    "slice": lambda emitter, y, index: [emitter._shift_coordinates(index, y.attrs["axis"], y.attrs["start"])],
    "concat": lambda emitter, y, index: [
        emitter._shift_coordinates(index, y.attrs["axis"], -start) for start, _ in get_concat_bounds(y)
    ],
}
"""For each layout op, the function that maps coordinates in its result to coordinates in each operand."""


def build_uniform_task(results: Sequence[Value], bits: int) -> Task:
    """Returns the task that stores each of the inline values `results` in one launch, with floats of `bits` bits."""
    source, programs = Source(bits), 0
    source.top.add_lines("program = tl.program_id(0)")
    for x in results:
        first, programs = programs, programs - (-x.row_numel // _ELEMENTS_PER_PROGRAM)
        code = source.top.make_child(f"if (program >= {first}) & (program < {programs}):")
        program = "program.to(tl.int64)" if x.row_numel >= 2**31 else "program"
        flat = code.emit_assignment(
            f"({program} - {first}) * {_ELEMENTS_PER_PROGRAM} + tl.arange(0, {_ELEMENTS_PER_PROGRAM})"
        )
        if x.row_numel:
            elements = UniformEmitter(code, f"[{_ELEMENTS_PER_PROGRAM}]")
            block = elements.emit_elements(x, elements.unravel_index(flat, x.shape))
            code.add_lines(f"tl.store({source.get_argument(x)} + {flat}, {block}, {flat} < {x.row_numel})")
            source.top.add_lines(code)
    function = source.build_function({}, _WARPS)

    def emit_launches(host: Host, _: None) -> None:
        host.add_launch(function, programs, [host.get_name(x) for x in source.arguments])

    return Task("weights", [x for x in source.arguments if x not in results], results, emit_launches)
