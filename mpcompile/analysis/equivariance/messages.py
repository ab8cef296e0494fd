"""The messages, labels and hints for violations of geometric and eigenvector symmetries."""

from mpcompile.analysis.equivariance.abstract_interpreter import Violation
from mpcompile.analysis.finding import Finding
from mpcompile.ir import Port

_TRANSFORMATION_PHRASES = {
    "rotation": "the input is rotated",
    "reflection": "the input is mirrored",
    "translation": "the input is shifted",
    "eigenvector-sign": "an eigenvector is negated",
    "eigenvector-basis": "the eigenvectors of a repeated eigenvalue are rotated",
}

_DEPENDENCY_PHRASES = {
    "rotation": "how the input is oriented",
    "reflection": "whether the input is mirrored",
    "translation": "where the origin is",
    "eigenvector-sign": "the sign of an eigenvector",
    "eigenvector-basis": "the basis chosen for a repeated eigenvalue",
}

_VECTOR_HINT = (
    "take `norm` or `dot` of vectors first; scale vectors by plain numbers, and let weights mix only channels"
)
_SPECTRAL_HINT = "sum products over the columns, as in `dot(g(values) * v[src], v[dst])`"
_SIGN_NET_HINT = "apply the same `f` to each column by itself and use `f(v) + f(-v)`, or " + _SPECTRAL_HINT
_EMPTY_SET_HINT = (
    "average with `mean(pos[src], empty = pos)`, or over a set that is never empty, such as `self_loops(edges)`"
)

_LABELS_AND_HINTS: dict[str, dict[str, tuple[str, str]]] = {
    "rotation": {
        "": ("this treats the coordinates of a vector one by one", _VECTOR_HINT),
        "slice": ("this picks coordinates out of a vector", _VECTOR_HINT),
        "add sub": (
            "one side turns with the input in a way that the other does not",
            "add only vectors to vectors; a `Linear` over vector channels needs `bias = false`",
        ),
        "contract collapse": ("this mixes the coordinates of a vector in a fixed frame", _VECTOR_HINT),
        "concat reshape": ("this makes the coordinates of a vector features like any other", _VECTOR_HINT),
        "dropout": (
            "this drops coordinates of a vector one by one",
            "apply `dropout` to a plain gate, and multiply the vector by that",
        ),
        "grad": ("this differentiates something that turns", "differentiate a plain value, such as an energy"),
    },
    "reflection": {
        "": (
            "a cross product, or what is made of one, has the other sign in a mirror",
            "use a signed volume through `abs` or its square, and a cross product in `norm` or a second `cross`",
        ),
    },
    "translation": {
        "": ("this reads where a point is", "subtract another point first, as in `pos[src] - pos[dst]`"),
        "add sub mul div contract collapse": (
            "the result is neither a point nor a vector",
            "subtract points, add a vector to a point, or average points with weights that sum to one",
        ),
        "mean select": ("an empty set gives the origin, which does not move", _EMPTY_SET_HINT),
        "reduce": ("the weights of the points in a set may not sum to one", _EMPTY_SET_HINT),
    },
    "eigenvector-sign": {"": ("each eigenvector's sign is arbitrary", _SIGN_NET_HINT)},
    "eigenvector-basis": {"": ("this reads eigenvectors one by one, but only their span is fixed", _SPECTRAL_HINT)},
}
"""A (label, hint) pair by diagnostic code and space-separated op names. The key "" is the default."""


_GEOMETRIC_TYPE_HINTS = {
    "point": "add a vector to a point",
    "vector": "scale vectors or differences of points by plain numbers",
    "eigenvector": "keep the columns apart, and scale them only by functions of their eigenvalues",
}


def _make_output_type_finding(code: str, violation: Violation, port: Port) -> Finding:
    """Returns the finding for output `port`, which does not transform as its declared geometric type requires."""
    if port.geometric_type == "plain":
        message = f"`{port.name}` changes when {_TRANSFORMATION_PHRASES[code]}"
        geometric_type = {"rotation": "vector", "translation": "point"}.get(code)
        hint = (
            f"if it is meant to move with the input, declare it a `{geometric_type}`; otherwise " * bool(geometric_type)
            + _LABELS_AND_HINTS[code][""][1]
        )
    else:
        message = f"`{port.name}` does not change as its kind says when {_TRANSFORMATION_PHRASES[code]}"
        hint = (
            _LABELS_AND_HINTS[code][""][1]
            if code == "reflection"
            else _GEOMETRIC_TYPE_HINTS[port.geometric_type] + ", or declare the kind that it has"
        )
    return Finding(
        code,
        violation.value,
        message,
        f"declared `{port.geometric_type}`",
        hint,
        (port.location,) if port.location else (),
    )


def make_finding(code: str, violation: Violation) -> Finding:
    """Returns the finding with diagnostic `code` for `violation`."""
    if violation.output:
        return _make_output_type_finding(code, violation, violation.output)
    hints_by_ops = _LABELS_AND_HINTS[code]
    label, hint = next(
        (text for ops, text in hints_by_ops.items() if violation.value.op in ops.split()), hints_by_ops[""]
    )
    return Finding(
        code,
        violation.value,
        f"the result depends on {_DEPENDENCY_PHRASES[code]}",
        label,
        hint,
        suppressible_at_outputs=True,
    )
