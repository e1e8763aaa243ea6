"""Tables as lines for a terminal or a pipe. No word is cut, and no line ends in spaces."""

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import typer
from rich.cells import cell_len

Rows = Sequence[Sequence[str]]  # the head, and then the others

_GAP = "   "
_COLOURS = {
    "yes": "green",
    "passed": "green",
    "partly": "yellow",
    "claimed": "blue",
    "no": "red",
    "failed": "red",
    "crashed": "red",
}


def table_lines(rows: Rows, width: int | None) -> Iterator[str]:
    """Cells wrap between words to fit `width`. Columns that still do not fit follow as a further table."""
    columns = list(zip_longest(*rows, fillvalue=""))
    widths = [max(map(cell_len, column)) for column in columns]
    if width is None:
        yield from _lines(rows, widths)
        return
    least = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
    repeated = 2 if rows[0][1:2] == ["op"] else 1  # the columns that name a row
    for band in _bands(least, repeated, width):
        fitted = _narrowed([widths[at] for at in band], [least[at] for at in band], width)
        yield from _lines(list(zip(*(columns[at] for at in band), strict=True)), fitted)


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _bands(least: Sequence[int], repeated: int, width: int) -> Iterator[list[int]]:
    band = list(range(repeated))
    for column in range(repeated, len(least)):
        if len(band) > repeated and _total([least[at] for at in (*band, column)]) > width:
            yield band
            band = band[:repeated]
        band.append(column)
    yield band


def _narrowed(widths: list[int], least: Sequence[int], width: int) -> list[int]:
    """Take from the widest column that has room to spare, until they fit."""
    widths = [min(each, max(width, needed)) for each, needed in zip(widths, least, strict=True)]
    while _total(widths) > width and (spare := [at for at, each in enumerate(widths) if each > least[at]]):
        widths[max(spare, key=widths.__getitem__)] -= 1
    return widths


def _lines(rows: Rows, widths: Sequence[int]) -> Iterator[str]:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for number, row in enumerate(rows):
        cells = [_wrapped(cell, width) for cell, width in zip(row, widths, strict=False)]
        colours = [_COLOURS.get(cell.partition(":")[0]) if has_colour and number else None for cell in row]
        for pieces in zip_longest(*cells, fillvalue=""):
            padded = (
                (typer.style(piece, colour) if colour and piece else piece) + " " * (width - cell_len(piece))
                for piece, colour, width in zip(pieces, colours, widths, strict=False)
            )
            yield _GAP.join(padded).rstrip()
        if number == 0:
            yield ("─" if sys.stdout.encoding.lower().startswith("utf") else "-") * _total(widths)


def _wrapped(cell: str, width: int) -> list[str]:
    if cell_len(cell) <= width:
        return [cell]
    return textwrap.wrap(cell, max(width, 1), break_long_words=False, break_on_hyphens=False)
