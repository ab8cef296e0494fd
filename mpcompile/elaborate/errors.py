"""Defines the exceptions of elaboration, and the limits that bound its time and memory."""

from mpcompile.diagnostics import Span

MAX_STEPS = 200_000
"""The limit on expressions evaluated, loop iterations run and values created for one model."""
TOO_MANY_STEPS = f"the model unrolls to more than {MAX_STEPS:,} operations"
MAX_ERRORS = 50
"""The number of errors at which the elaboration of a model, or the loading of a file's imports, stops."""
MAX_DEPTH = 120
"""The limit on the nesting of expressions, blocks and calls."""
MAX_ITEMS = 10_000
"""The limit on the items of a list, nested ones included, and on the characters of a string."""
MAX_LIST_DEPTH = 8
MAX_RANK = 8
MAX_CONSTANT_ELEMENTS = 2**24
"""The limit on the elements of a materialised constant, such as `eye(n)`."""
MAX_ELEMENTS = 2**32
"""The limit on the elements in one row of a value, and in all parameters together."""


class ElaborationError(Exception):
    """An error in a spec. If `span` is None, the error is located at the expression being evaluated."""

    def __init__(self, code: str, message: str, fix: str = "", span: Span | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.fix, self.span = code, message, fix, span


class CascadingError(Exception):
    """Aborts a statement, without a new diagnostic, because of an error that is already reported."""


class ErrorValue:
    """The sentinel that a name is bound to after the statement that defines it has failed."""
