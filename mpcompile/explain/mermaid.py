"""Renders a diagram as a Mermaid flowchart."""

import re
from itertools import groupby

from mpcompile.explain.diagram import COLOURS, Box, Diagram


def _escape_text(text: str) -> str:
    """Returns `text` with entity codes for the characters that Mermaid, Markdown or HTML could read as markup."""
    return re.sub(r"[^\w ,.=+/()\[\]×…-]|\b_|_\b|(?<=\])\(", lambda match: f"#{ord(match[0])};", text)


def _format_node(index: int, box: Box) -> str:
    lines = filter(None, [f"{box.statement} {box.title}", box.formula, box.type])
    return f'n{index}["{"<br>".join(map(_escape_text, lines))}"]:::{box.statement}'


def render_mermaid(diagram: Diagram) -> str:
    lines = ["flowchart TD"]
    for layer, group in groupby(enumerate(diagram.boxes), lambda item: item[1].layer):
        members = list(group)
        nodes = [f"  {'  ' * bool(layer)}{_format_node(*member)}" for member in members]
        lines += [f'  subgraph s{members[0][0]}["{_escape_text(layer)}"]', *nodes, "  end"] if layer else nodes
    lines += [f"  n{start} {'-->' if start < end else '-.->'} n{end}" for start, end in diagram.arrows]
    lines += [
        f"  classDef {name} fill:{fill},stroke:{stroke},color:#212529" for name, (fill, stroke) in COLOURS.items()
    ]
    return "\n".join(lines)
