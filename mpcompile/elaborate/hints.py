"""Suggests replacements for undefined names that come from Python, PyTorch or PyG, or that need an import."""

from functools import cache

from mpcompile.elaborate.modules import load_library_exports

_EQUIVALENT_NAMES = {
    "True": "true",
    "False": "false",
    "None": "none",
    "cat": "concat",
    "pow": "**",
    "matmul": "@",
    "clip": "clamp",
    "view": "reshape",
    "permute": "transpose",
    "unsqueeze": "x[:, None]",
    "amax": "max",
    "amin": "min",
    "avg": "mean",
    "add": "sum",
    "ReLU": "relu",
    "edge": "edges",
    "add_self_loops": "self_loops",
    "x_j": "x[src]",
    "x_i": "x[dst]",
    "global_add_pool": "readout g = sum(h)",
    "global_mean_pool": "readout g = mean(h)",
    "global_max_pool": "readout g = max(h)",
    "scatter": "aggregate a = sum(m)",
    "propagate": "aggregate a = sum(m)",
}
_SPECIAL_HINTS = {
    "batch": "leave it out: a `readout` and the norms work graph by graph by themselves",
    "edge_index": "call a layer without it, as `conv(x)`; the set is `edges`, and its ends are `src` and `dst`",
}


_get_cached_exports = cache(load_library_exports)


def get_name_hint(name: str) -> str:
    """Returns a hint for the undefined `name`, or an empty string if there is none."""
    if name in _SPECIAL_HINTS:
        return _SPECIAL_HINTS[name]
    if name in _EQUIVALENT_NAMES:
        return f"write `{_EQUIVALENT_NAMES[name]}`"
    modules = (
        x
        for x in ("std.nn", "std.aggr", "std.norm", "std.conv")
        if name[0].isupper() and name in _get_cached_exports(x)
    )
    return next((f"add `from {module} import {name}` at the top of the file" for module in modules), "")
