"""Text for terminals, spreadsheets and Markdown."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence


def printable(text: str) -> str:
    """Spell out control characters, with which a file name could rewrite the screen."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def aligned(rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> str:
    return "".join(aligned_lines(lambda: rows, numeric))


def aligned_lines(
    rows: Callable[[], Iterable[Sequence[str]]], numeric: Container[int] = ()
) -> Iterator[str]:
    """Goes through the rows twice, so that it need not hold them."""
    widths: defaultdict[int, int] = defaultdict(int)
    for row in rows():
        for index, cell in enumerate(map(printable, row)):
            widths[index] = max(widths[index], len(cell))
    for row in rows():
        cells = (
            cell.rjust(widths[index]) if index in numeric else cell.ljust(widths[index])
            for index, cell in enumerate(map(printable, row))
        )
        yield "  ".join(cells).rstrip() + "\n"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    lines = [header, ["---"] * len(header), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
