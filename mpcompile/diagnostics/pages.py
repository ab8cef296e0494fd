"""Builds the documentation page of each diagnostic code: a description, an invalid spec and its correction.

`pages.md` has a section for each code with the description, the invalid spec and a diff that corrects it. The invalid
spec is either an inline code block or the name of a file in `specs/violations`.
"""

import re
import textwrap
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from mpcompile.diagnostics.codes import CODES, SUPPRESSIBLE_CODES

_INTRODUCTION = """\
# Diagnostics

Every error and warning has a code. `mpcompile explain CODE` prints its section of this page, and
`mpcompile explain codes` the whole page. To change it, edit `mpcompile/diagnostics/pages.md`.

`@allow("code")` on the line above a statement or declaration waives a code there, if the code can be waived. A model
with a waived error is never reported as proved.

| code | meaning | can be waived |
| --- | --- | --- |"""


@dataclass(frozen=True)
class Page:
    code: str
    description: str
    invalid_spec: str
    corrected_spec: str
    """Both specs are empty for a code that the text of a spec cannot cause."""

    def __str__(self) -> str:
        meaning = CODES[self.code]
        parts = [f"## {self.code}", textwrap.fill(f"{meaning[0].upper()}{meaning[1:]}. {self.description}", 120)]
        if self.invalid_spec:
            parts += [f"Wrong:\n\n```mp-wrong\n{self.invalid_spec}```", f"Right:\n\n```mp\n{self.corrected_spec}```"]
        return "\n\n".join(parts)


def _parse_page(section: str) -> Page:
    """Returns the page for one `section` of `pages.md`, applying its diff to derive the corrected spec."""
    code, _, body = section.partition("\n")
    description, *blocks = re.split(r"^```\w*\n", body, flags=re.MULTILINE)
    invalid_spec, edits = blocks[::2] or ["", ""]
    if invalid_spec.endswith(".mp\n"):
        text = files("mpcompile.specs").joinpath("violations", invalid_spec.strip()).read_text("utf-8")
        invalid_spec = re.sub(r"\A(#.*\n)+", "", text)
    corrected_spec = invalid_spec
    for old, new in re.findall(r"^- (.*)\n((?:\+.*\n)*)", edits, flags=re.MULTILINE):
        corrected_spec = corrected_spec.replace(old, "\n".join(line[2:] for line in new.splitlines()))
    return Page(code, " ".join(description.split()), invalid_spec, corrected_spec)


@cache
def load_pages() -> dict[str, Page]:
    """Returns the pages of `pages.md`, keyed by diagnostic code."""
    sections = ("\n" + files("mpcompile.diagnostics").joinpath("pages.md").read_text("utf-8")).split("\n## ")[1:]
    return {page.code: page for page in (_parse_page(section + "\n") for section in sections)}


def render_reference() -> str:
    """Returns the Markdown text of `docs/diagnostics.md`."""
    rows = [
        f"| [`{code}`](#{code}) | {text} | {'yes' if code in SUPPRESSIBLE_CODES else 'no'} |"
        for code, text in CODES.items()
    ]
    return "\n\n".join(["\n".join([_INTRODUCTION, *rows]), *(str(load_pages()[code]) for code in CODES)])
