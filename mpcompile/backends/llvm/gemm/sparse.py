"""Emits matmuls that skip the zeros in the rows of A, for sparse inputs such as bags of words and one-hot codes.

Each sum adds its terms in the order of the dense matmul, and a zero is skipped only if the other factor is finite. The
result therefore equals the dense result, whichever rows take this path.
"""

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.gemm.microkernel import Gemm
from mpcompile.backends.llvm.ir_builder import BYTES, Function, Module, Reg, Variable
from mpcompile.backends.llvm.kernel_context import KernelContext
from mpcompile.backends.llvm.loop_nests import iterate_axis

MASK_BITS = 64
"""The number of elements in one nonzero mask. Narrower rows are always treated as dense."""
_UNKNOWN, _FINITE, _NOT_FINITE = range(3)


def emit_sparse_gemm(gemm: Gemm, context: KernelContext, c: Reg, a: Reg, b: Reg, n: Reg) -> Reg:
    """Emits `gemm` for the sparse rows of `a` before its first dense row, and returns the number of those rows."""
    fn, name = context.fn, f"sparse_{gemm.name}"
    if gemm.inner < MASK_BITS:
        return fn.const(0)
    if name not in fn.module.functions:
        _add_function(gemm, fn.module, name)
    indices = context.allocate_buffer(
        "i64", gemm.inner // heuristics.MIN_SPARSITY_RATIO + heuristics.BRANCHLESS_NONZEROS
    )
    return fn.call(name, [c, a, b, n, indices, context.allocate_flag()], "i64")


def _add_function(gemm: Gemm, module: Module, name: str) -> None:
    """Adds the function `name`, which multiplies rows until one is dense or has a non-finite other factor."""
    fn, llvm_type = module.add_function(name, "i64"), gemm.llvm_type
    c, a, b, n, indices, finite_flag = map(fn.add_parameter, ("ptr", "ptr", "ptr", "i64", "ptr", "ptr"))
    with fn.emit_loop(0, n) as row:
        a_row = a.gep(row * gemm.inner, llvm_type)
        count = _emit_nonzero_indices(gemm, a_row, indices, row)
        if gemm.reduces_rows:
            b_row = b.gep(row * gemm.columns, llvm_type)
            fn.emit_return_if(~_emit_is_finite(b_row, llvm_type, gemm.columns), row)
            _emit_outer_product(gemm, c, a_row, b_row, indices, count)
        else:
            with fn.emit_if(finite_flag.load("i8").compare("eq", _UNKNOWN)):
                finite = _emit_is_finite(b, llvm_type, gemm.inner * gemm.columns)
                finite_flag.store(finite.select(fn.const(_FINITE, "i8"), _NOT_FINITE))
            fn.emit_return_if(finite_flag.load("i8").compare("ne", _FINITE), row)
            _emit_row_product(gemm, c.gep(row * gemm.columns, llvm_type), a_row, b, indices, count)
    fn.emit_return(n)


def _emit_nonzero_indices(gemm: Gemm, x: Reg, indices: Reg, row: Reg) -> Reg:
    """Writes the positions of the nonzeros of `x` to `indices`, and returns their count.

    If `x` is dense, the generated function returns `row` instead.
    """
    fn = x.fn
    count = fn.add_variable(fn.const(0))
    for word in iterate_axis(fn, gemm.inner, MASK_BITS, unrolled=False):
        # The last mask overlaps the previous one.
        skipped, start = MASK_BITS - word.extent, (word.base or fn.const(0)) + word.start
        bits = x.gep(start - skipped, gemm.llvm_type).load(gemm.llvm_type, MASK_BITS).compare("une", 0)
        mask = fn.add_variable(fn.emit_instruction(f"bitcast {bits} to i64", "i64").binary_op("lshr", skipped))
        cursor = fn.add_variable(count.get())
        count.set(count.get() + mask.get().call_intrinsic("ctpop"))
        fn.emit_return_if(count.get() > gemm.inner // heuristics.MIN_SPARSITY_RATIO, row)
        header = fn.start_basic_block()
        for _ in range(heuristics.BRANCHLESS_NONZEROS):
            _append_lowest_bit(mask, start, indices, cursor)
        with fn.emit_if(mask.get().compare("ne", 0), next_label=header):
            pass
    return count.get()


def _append_lowest_bit(mask: Variable, start: Reg, indices: Reg, cursor: Variable) -> None:
    """Stores `start` plus the position of the lowest set bit of `mask` at `indices[cursor]`, and clears that bit."""
    bits = mask.get()
    indices.gep(cursor.get(), "i64").store(start + bits.call_intrinsic("cttz", bits.fn.const(0, "i1")))
    mask.set(bits.binary_op("and", bits - 1))
    cursor.set(cursor.get() + 1)


def _emit_is_finite(x: Reg, llvm_type: str, size: int) -> Reg:
    """Returns whether all `size` floats at the address `x` are finite."""
    fn = x.fn
    lanes = min(size, fn.module.cpu.vector_bytes // BYTES[llvm_type])
    zeros = fn.add_variable(fn.const(0, llvm_type, lanes))
    for axis_range in iterate_axis(fn, size, lanes, unrolled=False):
        vector = x.gep((axis_range.base or fn.const(0)) + min(axis_range.start, size - lanes), llvm_type).load(
            llvm_type, lanes
        )
        zeros.set(zeros.get() + (vector - vector))
    return fn.call(f"llvm.vector.reduce.and.v{lanes}i1", [zeros.get().compare("ord", 0)], "i1")


def _load_term(gemm: Gemm, a: Reg, indices: Reg, i: Reg, matrix: Reg, lanes: int) -> tuple[Reg, Reg]:
    """Returns the `i`-th nonzero of `a`, broadcast to `lanes` lanes, and the address of its row of `matrix`."""
    k = indices.gep(i, "i64").load("i64")
    return a.gep(k, gemm.llvm_type).load(gemm.llvm_type, 1).shuffle([0] * lanes), matrix.gep(
        k * gemm.columns, gemm.llvm_type
    )


def _get_max_panel_vectors(fn: Function) -> int:
    return fn.module.cpu.register_count // 4


def _emit_row_product(gemm: Gemm, c: Reg, a: Reg, b: Reg, indices: Reg, count: Reg) -> None:
    """Emits one row of `c` as the sum of the rows of `b` weighted by the `count` nonzeros of the row `a`."""
    fn, llvm_type = c.fn, gemm.llvm_type
    for start, _, vectors in gemm.iterate_panels(fn, _get_max_panel_vectors(fn)):
        lanes = vectors[0].extent
        sums = {x.start: fn.add_variable(fn.const(0, llvm_type, lanes)) for x in vectors}
        with fn.emit_loop(0, count) as i:
            factor, b_row = _load_term(gemm, a, indices, i, b.gep(start, llvm_type), lanes)
            for offset, total in sums.items():
                total.set(factor.fma(b_row.gep(offset, llvm_type).load(llvm_type, lanes), total.get()))
        for offset, total in sums.items():
            c.gep(start + offset, llvm_type).store(total.get())


def _emit_outer_product(gemm: Gemm, c: Reg, a: Reg, b: Reg, indices: Reg, count: Reg) -> None:
    """Emits `c += outer(a, b)` for the `count` nonzeros of the row `a`."""
    fn, llvm_type = c.fn, gemm.llvm_type
    for start, _, vectors in gemm.iterate_panels(fn, _get_max_panel_vectors(fn)):
        lanes = vectors[0].extent
        right = {x.start: b.gep(start + x.start, llvm_type).load(llvm_type, lanes) for x in vectors}
        with fn.emit_loop(0, count) as i:
            factor, c_row = _load_term(gemm, a, indices, i, c.gep(start, llvm_type), lanes)
            sums = {
                offset: factor.fma(x, c_row.gep(offset, llvm_type).load(llvm_type, lanes))
                for offset, x in right.items()
            }
            for offset, total in sums.items():
                c_row.gep(offset, llvm_type).store(total)
