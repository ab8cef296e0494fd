"""Lists the keywords of the language, for diagnostics, completion and highlighting."""

import unicodedata

DECLARATIONS = ("layer", "model", "aggregator", "fn", "from")
STATEMENTS = (
    *("let", "message", "aggregate", "update", "readout", "output", "input", "param", "buffer", "nodes"),
    *("for", "if", "require", "return", "fold"),
)
CONNECTIVES = ("as", "elif", "else", "import", "over", "with")
OPERATORS = ("and", "in", "is", "not", "or")
CONSTANTS = {"true": True, "false": False, "none": None}
DOMAINS = ("node", "edge", "graph", "any")
ELEMENT_KINDS = ("float", "int", "bool", "point", "vector", "eigenvector")


def normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFKC form, so that equivalent encodings are one identifier, as in Python."""
    return unicodedata.normalize("NFKC", name)
