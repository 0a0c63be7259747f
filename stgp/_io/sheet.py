"""A sample sheet: one row a slide, with the columns `sample` and `path`, and `coordinates` for tables of counts."""

import os
from dataclasses import dataclass
from pathlib import Path

from stgp._io.files import InputError
from stgp._io.source import PathLike, absolute
from stgp._io.table import read_table


@dataclass(frozen=True)
class Slide:
    name: str
    path: Path
    coordinates: Path | None = None


def read_sheet(path: PathLike) -> list[Slide]:
    """Relative paths start from the sheet's own folder."""
    sheet = absolute(path)
    if not sheet.is_file():
        raise FileNotFoundError(f"The sample sheet {sheet} does not exist.")
    table = read_table(sheet, ("sample", "path"))

    def paths(column: str) -> list[Path | None]:
        # Not `texts`: a file's name must stay as it is spelled, accents and all.
        name = table.find(column)
        cells = [str(cell).strip() for cell in table.cells[name]] if name else [""] * len(table.cells)
        return [absolute(sheet.parent / os.path.expanduser(cell)) if cell else None for cell in cells]

    slides: dict[str, Slide] = {}
    for row, (name, where, coordinates) in enumerate(
        zip(table.texts("sample"), paths("path"), paths("coordinates"), strict=True)
    ):
        if not name or where is None:
            raise InputError(f"{table.place(row)}: the {'path' if name else 'sample'} is missing. Fill it in.")
        if name in slides:
            raise InputError(f"{table.place(row)}: the sample {name!r} is listed twice. Give each its own name.")
        slides[name] = Slide(name, where, coordinates)
    return list(slides.values())
