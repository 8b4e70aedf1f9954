#!/usr/bin/env python3
"""Draws docs/speed.svg from the first table of docs/performance.md. With --check, only says whether it is current."""

import re
import sys
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = {"Mooncake": "#b8b8b8", "NIXL": "#757575", "Polyrail as Mooncake": "#6baed6", "Polyrail as NIXL": "#08519c"}
LEFT, TOP, WIDTH, BAR, GAP = 210, 64, 520, 11, 12

Row = dict[str, str]


def first_table(page: str) -> list[Row]:
    lines = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def share(row: Row, column: str) -> float:
    """Its speed as a share of the floor's."""
    ratio = float(row[column]) / float(row["Floor"])
    return 1 / ratio if row["Unit"] == "µs" else ratio


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def draw(rows: list[Row]) -> str:
    floor = WIDTH / max(1, *(share(row, column) for row in rows for column in COLOURS))
    group = len(COLOURS) * BAR + GAP
    width, height = LEFT + WIDTH + 70, TOP + len(rows) * group
    parts = [box(0, 0, width, height, "white"), text(10, 18, "Speed as a share of the floor; longer is faster")]
    for index, (column, colour) in enumerate(COLOURS.items()):
        parts += [box(10 + 170 * index, 27, BAR, BAR, colour), text(26 + 170 * index, 37, column)]
    parts += [box(LEFT + floor, TOP - 4, 1, height, "#d95f02"), text(LEFT + floor - 14, TOP - 8, "Floor")]
    for index, row in enumerate(rows):
        top = TOP + index * group
        parts.append(text(LEFT - 8, top + 2 * BAR + 4, row["Work"], ' text-anchor="end"'))
        for place, (column, colour) in enumerate(COLOURS.items()):
            length, y = floor * share(row, column), top + place * BAR
            label = text(LEFT + length + 4, y + BAR - 2, f"{row[column]} {row['Unit']}", ' font-size="10"')
            parts += [box(LEFT, y, max(length, 1), BAR - 1, colour), label]
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    rows = first_table((DOCS / "performance.md").read_text())
    chart, path = draw([row for row in rows if row["Floor"]]), DOCS / "speed.svg"
    if sys.argv[1:] == ["--check"]:
        sys.exit(None if path.read_text() == chart else f"{path} is out of date: run scripts/chart.py")
    elif sys.argv[1:]:
        sys.exit("usage: scripts/chart.py [--check]")
    path.write_text(chart)


if __name__ == "__main__":
    main()
