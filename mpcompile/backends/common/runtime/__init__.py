"""The functions and classes that generated code calls.

They are copied into standalone source, so they may use only `torch`, `F`, `Tensor` and each other. `Any` annotations
are removed from the copy.
"""

import inspect
from typing import Any

from mpcompile.backends.common.runtime import (
    arithmetic,
    arrays,
    attention,
    heuristics,
    inplace,
    input_validation,
    modes,
    nan_safe,
    norms,
    segment_index,
    segment_matmul,
    segment_reductions,
    spmm,
)
from mpcompile.runtime import index_checks

RUNTIME_DEFINITIONS: dict[str, Any] = {
    name: helper
    for module in (
        input_validation,
        index_checks,
        heuristics,
        modes,
        inplace,
        segment_reductions,
        segment_index,
        spmm,
        segment_matmul,
        norms,
        arithmetic,
        arrays,
        attention,
        nan_safe,
    )
    for name, helper in vars(module).items()
    if (inspect.isfunction(helper) or inspect.isclass(helper)) and helper.__module__ == module.__name__
}
