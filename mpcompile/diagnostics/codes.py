"""Lists every diagnostic code with a one-line description."""

_LANGUAGE_CODES = {
    "file": "a file cannot be read as UTF-8 text",
    "syntax": "the text does not follow the grammar",
    "import": "an import names no file or declaration, or imports form a cycle",
    "unknown-name": "a name is not defined where it is used",
    "duplicate": "a declaration, input, output, argument or `state_dict` key is given twice",
    "argument": "a call has missing, extra or unsuitable arguments",
    "type": "an operation got the wrong kind of value",
    "shape": "feature shapes do not fit",
    "domain": "values live on domains that do not fit",
    "set-function": "a set function has no set to range over, or its argument does not vary over it",
    "placement": "a statement or function stands where it is not allowed",
    "compile-time": "a value must be known at compile time, or compile-time arithmetic failed",
    "requirement": "a `require` does not hold",
    "recursion": "a declaration calls itself",
    "limit": "a spec exceeds a limit on size, nesting, unrolling or arithmetic",
}

_SYMMETRY_CODES = {
    "order-dependent": "a result depends on the order in which a set is stored",
    "unproven-fold": "a fold has neither a proof of order independence nor a counterexample",
    "tie-order": "ties are broken by storage order",
    "node-identity": "a result depends on how nodes or edges are numbered",
    "batch-dependent": "in evaluation, one graph's result depends on the others in its batch",
    "eigenvector-sign": "an output changes when an eigenvector is negated",
    "eigenvector-basis": "an output changes when a repeated eigenvalue's vectors are rotated",
    "rotation": "an output does not follow a rotation of the input as its kind says",
    "reflection": "an output does not follow a mirroring of the input as its kind says",
    "translation": "an output does not follow a shift of the input as its kind says",
}

_WARNING_CODES = {
    "unchecked": "`lint` found no sample hyperparameters with which to check a declaration",
    "unused-parameter": "a parameter reaches no output, so it is never trained",
    "unused-input": "an input reaches no output",
    "unused-message": "a message reaches no output",
    "softmax-cancels": "a term or bias is the same throughout a set, so it cancels in a softmax",
    "blind-attention": "attention ranges over all pairs, and nothing in the model sees the edges",
}

CODES = _LANGUAGE_CODES | _SYMMETRY_CODES | _WARNING_CODES

SUPPRESSIBLE_CODES = frozenset(_SYMMETRY_CODES | _WARNING_CODES)
"""The codes that `@allow` accepts."""
