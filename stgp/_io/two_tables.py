"""A table of counts, either way round, with a table of coordinates."""

from array import array
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.utils import make_index_unique

from stgp._io.files import InputError
from stgp._io.join import rows_for
from stgp._io.text import SEPARATORS, Table, clean, filled_width, fit_width, head, read_table, rows, to_numbers

# The first two of each are needed, and the third is used if it is there.
_AXES = (
    ("x", "y", "z"),
    ("x_centroid", "y_centroid", "z_centroid"),
    ("center_x", "center_y", "center_z"),
    ("xcoord", "ycoord", "zcoord"),
    ("pxl_col_in_fullres", "pxl_row_in_fullres"),
    ("imagecol", "imagerow"),
)
_ID_COLUMNS = ("barcode", "barcodes", "cell_id", "spot_id", "cell", "spot", "id")
_TOTALS = ("total", "totals", "sum", "grand total")
_ZEROS = frozenset(("0", "0.0"))


def read_tables(counts_file: Path, coordinates_file: Path) -> AnnData:
    table = read_table(coordinates_file, *(axes[:2] for axes in _AXES))
    axes = [name for name in next(a for a in _AXES if table.find(a[0]) and table.find(a[1])) if table.find(name)]
    id_column = _id_column(table, axes)
    known = table.texts(id_column)
    counts, spots, genes = _read_counts(counts_file, known)
    in_rows, in_columns = spots.isin(known).mean(), genes.isin(known).mean()
    if in_rows == in_columns == 1:
        raise InputError(
            f"Both the rows and the columns of {counts_file} are named like the spots of {coordinates_file.name}. "
            "Give the genes names of their own."
        )
    if in_rows == in_columns == 0:
        raise InputError(
            f"Neither the rows ({spots[0]!r}, ...) nor the columns ({genes[0]!r}, ...) of {counts_file} are named "
            f"like the spots of {coordinates_file} ({known[0]!r}, ...). Use the same names in both."
        )
    if in_columns > in_rows:
        counts, spots, genes = counts.T.tocsr(), genes, spots
    table = rows_for(spots, counts_file, table, id_column)
    obs = table.annotations(id_column, *axes).set_axis(spots)
    var = pd.DataFrame(index=make_index_unique(genes))
    return AnnData(counts, obs=obs, var=var, obsm={"spatial": table.numbers(*axes)})


def _id_column(table: Table, axes: list[str]) -> str:
    others = [name.lower() for name in table.cells.columns if name.lower() not in axes]
    if not others:
        raise InputError(f"{table.path} has no column of spot names. Add one called 'barcode', to match the counts.")
    return next((name for name in _ID_COLUMNS if name in others), others[0])


def _read_counts(path: Path, spots: list[str]) -> tuple[sp.csr_matrix, pd.Index, pd.Index]:
    """The matrix, a row at a time so that it is never dense, and the names of its rows and columns."""
    separator, header_line, (corner, *columns) = _find_header(path)
    if corner and corner in spots:
        raise InputError(f"{path} has no header above the row of {corner!r}. Put a name above every column.")
    names, lines, texts, indices, starts = [], [], [], array("i"), [0]
    for row in rows(path, separator):
        if row[0] > header_line:
            name, *values = fit_width(path, row, len(columns) + 1)
            filled = [index for index, value in enumerate(values) if value not in _ZEROS]
            names.append(clean(name))
            lines.append(row[0])
            texts += [values[index] for index in filled]
            indices.extend(filled)
            starts.append(len(texts))
    if not names:
        raise InputError(f"{path} has a header and no rows.")
    for labels, where in ((names, lambda k: f"line {lines[k]}"), (columns, lambda k: f"column {k + 2}")):
        for k, label in enumerate(labels):
            if not label or label.lower() in _TOTALS:
                problem = f"{label!r} is a total, not a spot or a gene. Remove it" if label else "the name is missing"
                raise InputError(f"{path}, {where(k)}: {problem}.")

    def place(entry: int) -> str:
        return f"{path}, line {lines[np.searchsorted(starts, entry, 'right') - 1]}, column {columns[indices[entry]]!r}"

    numbers = to_numbers(np.array(texts, dtype=object), separator, place).astype(np.float32)
    counts = sp.csr_matrix((numbers, np.asarray(indices), starts), shape=(len(names), len(columns)))
    counts.eliminate_zeros()
    return counts, pd.Index(names), pd.Index(columns)


def _find_header(path: Path) -> tuple[str, int, list[str]]:
    """The separator, the header's line and its names. The header is the first row as full as those of the body."""
    heads = {separator: head(path, separator) for separator in SEPARATORS}
    widths = {}
    for separator, first_rows in heads.items():
        usual = Counter(filled_width(cells) for _, cells in reversed(first_rows)).most_common(1)
        widths[separator] = usual[0][0] if usual else 0
    # Commas last: beside another separator they are decimal marks.
    for separator in sorted(SEPARATORS, key=lambda separator: separator == ","):
        width = widths[separator]
        for line, cells in heads[separator] if width > 1 else ():
            names = [clean(cell) for cell in cells[: filled_width(cells)]]
            # R's write.table puts no name above its row names.
            if len(names) >= width - 1 and all(names[1:]) and (len(names) > 1 or line == 1):
                return separator, line, names if len(names) >= width else ["", *names]
    raise InputError(
        f"{path} is not a table of counts. It needs a name above each column and a name at the start of each row, "
        "with commas, tabs or semicolons between the values."
    )
