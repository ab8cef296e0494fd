"""Show the models to start from, and the standard library.

`mpcompile new NAME --from MODEL` copies a model. A spec imports a layer: `from std.conv import GATConv`.
"""

import argparse
import re
import sys
import textwrap
from pathlib import Path

from mpcompile.tools.colour import format_heading
from mpcompile.tools.explain_format import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _summarize_spec(path: Path) -> str:
    """Returns the paper that the opening comment of the spec at `path` cites, or else the comment's first words."""
    comment = " ".join(line[1:].strip() for line in re.findall(r"^#.*", path.read_text("utf-8"), re.MULTILINE))
    paper = re.match(r'[^"]{,100}("[^"]+" \(\d+\))', comment)
    return textwrap.shorten(paper[1] if paper else comment.partition(":")[0], 96, placeholder=" …")


def run_command(options: argparse.Namespace) -> int:
    from mpcompile.tools.library import list_models, list_standard_modules

    rows = [[name, _summarize_spec(path)] for name, path in list_models().items()]
    sections = {"Models, for `mpcompile new NAME --from MODEL`": format_table(rows)}
    for name, declarations in list_standard_modules():
        title = f"{name}, which needs no import" if name == "std.prelude" else name
        sections[title] = textwrap.wrap(", ".join(declarations), 116)
    print(
        "\n\n".join(
            "\n  ".join([format_heading(title, sys.stdout), *lines]) for title, lines in sections.items() if lines
        )
    )
    return 0
