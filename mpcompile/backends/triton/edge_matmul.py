"""Emits matmuls on edges inside a fused kernel, for graphs on which their operands are too large to materialise."""

import itertools
from dataclasses import replace

from mpcompile.backends.triton.blocks import Block, MemoryView, emit_coordinate, pad_shape
from mpcompile.backends.triton.precision import MIN_TILE_SIZE
from mpcompile.backends.triton.source_builder import Section
from mpcompile.backends.triton.uniform_values import UniformEmitter
from mpcompile.ir import Value

_MAX_WEIGHT_WORDS, _MAX_DEPTH = 4096, 64
"""The limits on the slice of the weights that is in shared memory at once: its words and its inner size."""
_MAX_RESIDENT_WORDS = 2 * _MAX_WEIGHT_WORDS
"""The total size of the single-step weights that may stay in shared memory throughout a segment loop."""


def flatten_to_matrix(code: Section, x: Block, conditions: list[str]) -> str:
    """Returns the 2-D block `x` as one matrix of all lanes' rows, with 0 where one of `conditions` is false."""
    rows, columns = pad_shape(x.shape)
    return f"tl.reshape({x.apply_mask(code, conditions, 0).name}, [R * {rows}, {columns}])"


def _emit_column_tile(code: Section, body: Section, x: Block | MemoryView, depth: int) -> str:
    """Returns the `depth` columns of `x` from `k` on as a matrix, in `body`, which is a loop over `k`.

    If `x` is in registers, it is split in `code` into a queue of tiles, which each iteration advances.
    """
    rows, length = x.shape
    masks = [f"({emit_coordinate(code.source, (rows, depth), 1)} + k < {length})"] if length % depth else []
    if isinstance(x, MemoryView):
        shifted = replace(x, code=body, pointers=f"({x.pointers} + k * {x.strides[1]})", shape=(rows, depth))
        return flatten_to_matrix(body, shifted.load(masks), [])
    padded = x.shift_axis(code, (rows, depth), 1, 0) if pad_shape(x.shape)[1] < depth else x
    parts = [code.emit_assignment(flatten_to_matrix(code, padded, []))]
    while len(parts) * depth < length:
        parts = [half for part in parts for half in _split_columns(code, part)]
    first = Block(body.emit_assignment(f"tl.reshape({parts[0]}, [R, {rows}, {depth}])"), x.dtype, (rows, depth))
    body.add_lines(*(f"{earlier} = {later}" for earlier, later in itertools.pairwise(parts[: -(-length // depth)])))
    return flatten_to_matrix(body, first, masks)


def _split_columns(code: Section, matrix: str) -> list[str]:
    both = code.emit_assignment(f"device.split_columns({matrix})")
    return [code.emit_assignment(f"{both}[{i}]") for i in range(2)]


def emit_matmul(code: Section, x: Block | MemoryView, y: Value, in_loop: bool) -> Block:
    """Emits the matmul `y` of `x` and its weights into `code`, and returns the result.

    The accumulator starts from a run-time zero, since Triton would otherwise fold a later addend into it in some
    kernels. That zero also hides the step count where the weights must not stay in shared memory (see `in_loop`).

    The tiling depends on the weights' shape alone, so that rounding is equal in every kernel. With several rows for
    each lane, only some kernels would use a wider tensor-core instruction, so such a matmul uses no tensor cores if it
    requires bitwise recomputation.
    """
    weights, result = y.args[1], Block("", y.dtype, y.shape)
    source, (rows, columns), length = code.source, pad_shape(result.shape), weights.shape[0]
    depth_limit = _MAX_WEIGHT_WORDS // (columns * source.count_words("float") ** 2)
    depth = max(min(pad_shape(weights.shape)[0], depth_limit, _MAX_DEPTH), MIN_TILE_SIZE)
    float_type = source.types["float"]
    precision = "'ieee'" if rows > 1 and y in source.requires_bitwise_recompute else "PRECISION"
    total = code.emit_assignment(f"tl.full([R * {rows}, {columns}], 0, {float_type}) + zero")
    stop = str(length)
    if in_loop and length <= depth:
        source.resident_weight_count += depth * columns
        stop += " + tl.cast(zero, tl.int32)" * (source.resident_weight_count > _MAX_RESIDENT_WORDS)
    # If this loop were unrolled, all its steps would load at once and spill registers.
    body = code.make_child(f"for k in range(0, {stop}, {depth}):")
    left, elements = _emit_column_tile(code, body, x, depth), UniformEmitter(body, f"[{depth}, {columns}]")
    i = elements.emit_broadcast(f"k + tl.arange(0, {depth})[:, None]")
    j = elements.emit_broadcast(f"tl.arange(0, {columns})[None, :]")
    right = elements.emit_elements(weights, (i, j))
    if length % depth:
        right = f"tl.where({i} < {length}, {right}, 0)"
    body.add_lines(f"{total} = device.dot({left}, {right}, {total}, {precision})")
    code.add_lines(body)
    return result.emit_like(code, f"tl.reshape({total}, {result.dims})")
