"""Writes docs/catalogue.md from the standard library and its test tables: `python -m tests.catalogue`."""

import re
from collections import Counter
from itertools import takewhile

from mpcompile.elaborate import read_module
from tests.support import aggr_norm_cases, conv_cases
from tests.support.paths import ROOT

PAGE_PATH = ROOT / "docs" / "catalogue.md"
PAGE_HEADER = """\
# The standard library

`python -m tests.catalogue` writes this page from the library and its tests. [Moving from PyG](pyg.md) lists the
differences. *Checked* says what the results are compared with, on how many sets of options, whether gradients are
compared too, and whether the ONNX export is run at other sizes. A dense formula stands in where PyG needs a compiled
extension.
"""


def describe_checks(cases):
    """Returns the text of the "checked" column for each layer name in `cases`.

    The outputs and gradients of every case are compared, and the first case of each layer is exported.
    """
    case_counts = Counter(case.name for case in cases)
    return {
        x.name: f"{'dense formula' if x.has_formula else 'PyG'} ({case_counts[x.name]}), gradients, ONNX" for x in cases
    }


def parse_declaration(declaration):
    """Returns the argument list of `declaration`, and the citation and equation lines of the comment above it."""
    lines, line_index = declaration.module.source.text.splitlines(), declaration.span.line - 1
    above = reversed(list(takewhile(lambda line: line.startswith(("#", "@")), reversed(lines[:line_index]))))
    comment = [line[1:] for line in above if line.startswith("#")]
    header = re.match(r"\w+ \w+\s*(?:\((.*?)\))?\s*[{=]", " ".join(lines[line_index:]))
    arguments = " ".join((header[1] or "").split()).rstrip(",").replace(" = ", "=")
    source = " ".join(line.strip() for line in comment if not line.startswith("  "))
    return arguments, source, [" ".join(line.split()) for line in comment if line.startswith("  ")]


def render_section(library, checks):
    """Yields the Markdown heading and table rows of `library`. `checks` is the result of `describe_checks`."""
    module = read_module(library)
    declarations = module.imports | module.declarations
    yield f"\n## `{library}`\n\n| name and arguments | definition | checked |\n| --- | --- | --- |"
    for name in sorted(checks, key=str.lower):
        arguments, source, equation = parse_declaration(declarations[name])
        path = declarations[name].module.source.file.rpartition("specs/")[2]
        definition = "<br>".join(filter(None, [source, *(f"`{line.replace('`', '')}`" for line in equation)])).replace(
            "|", "\\|"
        )
        yield f"| [`{name}`](../specs/{path})<br>`({arguments})` | {definition} | {checks[name]} |"


def render_page():
    tables = {"std.conv": conv_cases.CASES, **aggr_norm_cases.CASES_BY_LIBRARY}
    return "\n".join(
        [
            PAGE_HEADER.rstrip(),
            *(line for name in tables for line in render_section(name, describe_checks(tables[name]))),
            "",
        ]
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
