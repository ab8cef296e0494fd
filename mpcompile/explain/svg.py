"""Renders a diagram as SVG, with the boxes in one column in execution order.

Arrows that skip boxes are routed on the right, and loop back edges on the left. The SVG has no ids and no style sheet,
so that several can share a notebook page.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from mpcompile.explain.diagram import COLOURS, Box, Diagram

_CHARACTER_WIDTH = 7.3
"""The width of a character in a monospace font of 12 pixels."""
_MARGIN, _PADDING, _GAP, _LANE_WIDTH, _HEADING_HEIGHT, _LINE_HEIGHT = 16, 10, 18, 10, 22, 17
_MAX_TEXT_LENGTH = 84
_TEXT_COLOUR, _MUTED_COLOUR = "#212529", "#6c757d"

Arrow = tuple[int, int]


def _measure_text(text: str) -> int:
    """Returns the width of `text` in monospace columns. A wide East Asian character takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _truncate_text(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _add_element(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    """Appends a `tag` element to `parent` and returns it. Underscores in attribute names become hyphens."""
    formatted = {name.replace("_", "-"): f"{x:g}" if isinstance(x, float) else str(x) for name, x in attributes.items()}
    element = SubElement(parent, tag, formatted)
    element.text = text
    return element


def _assign_lanes(arrows: Sequence[Arrow]) -> dict[Arrow, int]:
    """Returns the vertical lane of each of `arrows`, counted from 1 beside the boxes.

    Arrows from the same box share a lane. Shorter arrows get the inner lanes.
    """
    spans: dict[int, set[int]] = {}
    for start, end in arrows:
        spans.setdefault(start, set()).update(range(min(start, end), max(start, end) + 1))
    occupied_rows: list[set[int]] = []
    lanes = {}
    for start in sorted(spans, key=lambda start: len(spans[start])):
        lanes[start] = lane = next(
            (i for i, rows in enumerate(occupied_rows) if not rows & spans[start]), len(occupied_rows)
        )
        occupied_rows += [set()] * (lane == len(occupied_rows))
        occupied_rows[lane] |= spans[start]
    return {arrow: lanes[arrow[0]] + 1 for arrow in arrows}


def _compute_box_height(box: Box) -> int:
    return 28 + _LINE_HEIGHT * bool(box.formula)


def _measure_box_lines(box: Box) -> Iterator[int]:
    """Yields the widths, in columns, of the title line, the formula and the layer label of `box`."""
    yield len(box.statement) + _measure_text(_truncate_text(box.title)) + _measure_text(_truncate_text(box.type)) + 5
    yield _measure_text(_truncate_text(box.formula))
    yield _measure_text(_truncate_text(box.layer))


class _Canvas:
    """The SVG element tree of a diagram under construction, with its layout in pixels."""

    def __init__(self, diagram: Diagram) -> None:
        self.boxes = diagram.boxes
        self.forward_lanes = _assign_lanes([(start, end) for start, end in diagram.arrows if end > start + 1])
        self.backward_lanes = _assign_lanes([(start, end) for start, end in diagram.arrows if end <= start])
        column_count = max(
            [
                _measure_text(_truncate_text(diagram.title)),
                32,
                *(n for box in self.boxes for n in _measure_box_lines(box)),
            ]
        )
        self.left = _MARGIN + _PADDING + _LANE_WIDTH * max([0, *(lane + 1 for lane in self.backward_lanes.values())])
        self.right = self.left + round(column_count * _CHARACTER_WIDTH) + 2 * _PADDING
        self.width = (
            self.right
            + _PADDING
            + _MARGIN
            + _LANE_WIDTH * max([0, *(lane + 1 for lane in self.forward_lanes.values())])
        )
        self.root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self.box_tops: list[int] = []

    def draw_layers(self, y: int) -> int:
        """Draws all boxes from `y` down, framing those of each layer call, and returns the bottom coordinate."""
        for layer, boxes in groupby(self.boxes, lambda box: box.layer):
            top = y
            if layer:
                frame = _add_element(
                    self.root, "rect", x=self.left - _PADDING, y=y, rx=8, fill="#fbfbfc", stroke="#ced4da"
                )
                _add_element(self.root, "text", _truncate_text(layer), x=self.left + 36, y=y + 15, fill=_MUTED_COLOUR)
                y += _HEADING_HEIGHT
            for box in boxes:
                self.draw_box(box, y)
                y += _compute_box_height(box) + _GAP
            if layer:
                y += _PADDING
                frame.attrib.update(width=str(self.right - self.left + 2 * _PADDING), height=str(y - _GAP - top))
        return y - _GAP

    def draw_box(self, box: Box, y: int) -> None:
        (fill, stroke), x, group = COLOURS[box.statement], self.left + _PADDING, _add_element(self.root, "g")
        self.box_tops.append(y)
        _add_element(
            group, "title", f"{box.statement} {box.name}: {box.type}" + f" = {box.formula}" * bool(box.formula)
        )
        size = {"width": self.right - self.left, "height": _compute_box_height(box)}
        _add_element(group, "rect", None, x=self.left, y=y, rx=5, fill=fill, stroke=stroke, **size)
        _add_element(group, "text", box.statement, x=x, y=y + 18, fill=stroke)
        _add_element(
            group,
            "text",
            _truncate_text(box.title),
            x=x + (len(box.statement) + 1) * _CHARACTER_WIDTH,
            y=y + 18,
            font_weight="bold",
        )
        _add_element(
            group, "text", _truncate_text(box.type), x=self.right - _PADDING, y=y + 18, fill=stroke, text_anchor="end"
        )
        if box.formula:
            _add_element(group, "text", _truncate_text(box.formula), x=x, y=y + 18 + _LINE_HEIGHT, fill="#495057")

    def draw_arrow(self, start: int, end: int) -> None:
        """Draws an arrow from the box with index `start` to the box with index `end`. A back edge is dashed."""
        bottom, start_offset, end_y = (
            self.box_tops[start] + _compute_box_height(self.boxes[start]),
            8,
            self.box_tops[end] + 9,
        )
        if end == start + 1:
            x, tip = self.left + 24, self.box_tops[end]
            line, head = f"M{x} {bottom}V{tip - 6}", f"M{x} {tip}l-4 -7h8z"
        else:
            side, x, lane = (1, self.right, self.forward_lanes) if end > start else (-1, self.left, self.backward_lanes)
            outer = x + side * (_PADDING + _LANE_WIDTH * lane[start, end])
            line = f"M{x} {bottom - start_offset}H{outer}V{end_y}H{x + 6 * side}"
            head = f"M{x} {end_y}l{7 * side} -4v8z"
        _add_element(
            self.root,
            "path",
            d=line,
            fill="none",
            stroke=_MUTED_COLOUR,
            stroke_dasharray="none" if end > start else "4 3",
        )
        _add_element(self.root, "path", d=head, fill=_MUTED_COLOUR)


def render_svg(diagram: Diagram) -> str:
    canvas = _Canvas(diagram)
    root = canvas.root
    _add_element(root, "title", diagram.title)
    _add_element(root, "rect", width="100%", height="100%", rx=8, fill="#ffffff")
    _add_element(root, "text", _truncate_text(diagram.title), x=canvas.left, y=_MARGIN + 10, font_weight="bold")
    width, height = canvas.width, canvas.draw_layers(_MARGIN + 24) + _MARGIN
    for start, end in diagram.arrows:
        canvas.draw_arrow(start, end)
    font = {"font-family": "DejaVu Sans Mono, Menlo, Consolas, monospace", "font-size": "12"}
    root.attrib.update(font, width=str(width), height=str(height), viewBox=f"0 0 {width} {height}", fill=_TEXT_COLOUR)
    return tostring(root, encoding="unicode")
