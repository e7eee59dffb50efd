"""CSV files, read by their headers."""

import csv
import sys
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Without blank lines, and without a last row that a live run is halfway through."""
    try:
        text = path.read_text("utf-8-sig").rstrip("\0")  # what a power cut can leave
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path}: save it as UTF-8 ({error})")
    reader = csv.reader(filter(str.strip, text.splitlines()), skipinitialspace=True)
    names = [name.strip() for name in next(reader, [])]
    rows = [dict(zip_longest(names, cells)) for cells in reader if any(cells)]  # None marks too many cells, or too few
    return rows[:-1] if rows and None in rows[-1].values() and not text.endswith("\n") else rows


def read_series(path: Path, column: str, required: bool = True) -> np.ndarray:
    """[rows, 3]: step, seconds and `column`, in the order of the steps. An empty cell is NaN."""
    rows, names = read_rows(path) if path.exists() else [], ["step", "seconds", column]
    missing, series = [name for name in names if rows and name not in rows[0]], list[float]()
    if missing and (required or missing != [column]):
        sys.exit(f"error: {path} has no column {missing[0]}; its first line must name them, with commas between")
    for number, row in enumerate([] if missing else rows, 1):
        try:
            if None in row or None in row.values():
                raise ValueError("it has more or fewer cells than the header")
            series += round(float(row["step"])), float(row["seconds"]), float(row[column] or "nan")
        except (ValueError, OverflowError) as error:
            sys.exit(f"error: {path} is damaged in row {number} below the header: {error}")
    table = np.array(series, float).reshape(-1, 3)
    return table[table[:, 0].argsort(kind="stable")]


def write_rows(path: Path, rows: list[Row]) -> None:
    """A benchmark's results. A float keeps two decimals, or three digits if that is more."""

    def rounded(x: Any) -> Any:
        return x if not isinstance(x, float) else round(x, 2) if abs(x) >= 1 else float(f"{x:.3g}")

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: rounded(x) for key, x in row.items()} for row in rows)
