"""Formats diagnostics as a SARIF 2.1.0 log, which code scanning services read."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mpcompile import __version__
from mpcompile.diagnostics import CODES, Diagnostic, Span
from mpcompile.diagnostics.pages import load_pages

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def _make_message(text: str) -> dict[str, str]:
    """Returns a SARIF message with `text`. Braces are doubled, since a single one would start a placeholder."""
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _make_uri(file: str) -> str:
    """Returns the URI of `file`, relative to the working directory if it is inside, as code scanners expect."""
    path = Path(os.path.abspath(file))
    if not path.is_relative_to(Path.cwd()):
        return path.as_uri()
    return quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))


def _make_location(span: Span) -> dict[str, Any]:
    region = {
        "startLine": span.line,
        "startColumn": span.column,
        "endLine": span.end_line,
        "endColumn": span.end_column,
    }
    return {"physicalLocation": {"artifactLocation": {"uri": _make_uri(span.file)}, "region": region}}


def _make_rule(code: str) -> dict[str, Any]:
    """Returns the SARIF rule that documents the diagnostic `code`."""
    page = load_pages()[code]
    return {
        "id": code,
        "shortDescription": {"text": CODES[code]},
        "fullDescription": {"text": page.description},
        "help": {"text": page.description, "markdown": str(page)},
    }


def _make_result(diagnostic: Diagnostic, codes: list[str]) -> dict[str, Any]:
    """Returns the SARIF result for `diagnostic`. `codes` lists the log's rules in order."""
    related = [
        {"id": i, **_make_location(span), "message": _make_message(label)}
        for i, (span, label) in enumerate(diagnostic.related)
    ]
    return {
        "ruleId": diagnostic.code,
        "ruleIndex": codes.index(diagnostic.code),
        "level": diagnostic.severity,
        "message": _make_message(
            "\n".join([diagnostic.message, *(f"{title}: {text}" for title, text in diagnostic.notes)])
        ),
        "locations": [_make_location(diagnostic.span)],
        "relatedLocations": related,
    }


def format_sarif(diagnostics: list[Diagnostic]) -> str:
    codes = list(dict.fromkeys(x.code for x in diagnostics))
    run = {
        "tool": {"driver": {"name": "mpcompile", "version": __version__, "rules": list(map(_make_rule, codes))}},
        "columnKind": "unicodeCodePoints",
        "results": [_make_result(x, codes) for x in diagnostics],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)
