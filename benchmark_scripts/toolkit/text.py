"""Names and numbers, written so that Markdown, spreadsheets and file systems take them for what they are."""

import html
import math
import re
from collections.abc import Iterable


def number(x: float) -> str:
    """Three significant digits or more."""
    if math.isnan(x):
        return "none"
    if 0 < abs(x) < 1 or abs(x) >= 1e12:
        return f"{x:#.3g}"
    return f"{x:.{0 if abs(x) >= 1000 else 1 if abs(x) >= 10 else 2}f}"


def markdown(text: object) -> str:
    """An underscore inside a word means nothing to Markdown, and stays as it is."""
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))
    return html.escape(escaped, quote=False)


def table(*rows: Iterable[object]) -> str:
    """Of cells that are Markdown already."""
    cells = [[str(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(cells[0]), *cells[1:]])


def not_a_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def file_name(text: str, taken: set[str]) -> str:
    """A name that is not among those `taken`, which it joins."""
    name = re.sub(r"[^\w.-]|^\.", "_", text)[:60]
    name += f"_{len(taken)}" * (name.casefold() in taken)
    taken.add(name.casefold())
    return name
