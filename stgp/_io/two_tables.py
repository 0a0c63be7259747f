"""A table of counts, either way round, with a table of coordinates."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from stgp._io.columns import find_non_genes
from stgp._io.counts import CountTable, read_counts
from stgp._io.files import InputError
from stgp._io.join import rows_for
from stgp._io.table import ColumnTable, read_table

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


def read_two_tables(counts_file: Path, coordinates_file: Path) -> AnnData:
    table = read_table(coordinates_file, *(axes[:2] for axes in _AXES))
    axes = [name for name in next(a for a in _AXES if table.find(a[0]) and table.find(a[1])) if table.find(name)]
    id_column = _id_column(table, axes)
    known = table.texts(id_column)
    counts = _with_spots_in_rows(read_counts(counts_file, known), known, id_column, coordinates_file)
    table = rows_for(counts.rows, counts_file, table, id_column)
    positions = table.numbers(*axes)
    obs = table.annotations(id_column, *axes)

    is_id = counts.columns.str.lower() == id_column
    is_gene = ~(is_id | find_non_genes(counts.columns) | _repeats_an_axis(counts, positions))
    if not is_gene.any():
        raise InputError(f"{counts_file} has no genes, only {', '.join(counts.columns[:8])}. Pass the table of counts.")
    if not is_gene.all():
        names = ", ".join(map(repr, counts.columns[~is_gene]))
        warnings.warn(
            f"Left out of the genes of {counts_file.name}, as other data about the spots: {names}.", stacklevel=4
        )
        extra = counts.table(~is_gene).annotations(id_column, *axes)
        obs = obs.join(extra.drop(columns=obs.columns, errors="ignore"))
    var = pd.DataFrame(index=make_index_unique(counts.columns[is_gene]))
    return AnnData(counts.matrix(is_gene), obs=obs.set_axis(counts.rows), var=var, obsm={"spatial": positions})


def _id_column(table: ColumnTable, axes: list[str]) -> str:
    others = [name.lower() for name in table.cells.columns if name.lower() not in axes]
    if not others:
        raise InputError(f"{table.path} has no column of spot names. Add one called 'barcode', to match the counts.")
    return next((name for name in _ID_COLUMNS if name in others), others[0])


def _with_spots_in_rows(counts: CountTable, known: list[str], id_column: str, coordinates_file: Path) -> CountTable:
    # pandas and R write row numbers before a column of ids, and the numbers could pass for ids.
    if (is_id := counts.columns.str.lower() == id_column).sum() == 1:
        ids = pd.Index(counts.table(is_id).texts(id_column))
        if ids.is_unique and ids.isin(known).all():
            return replace(counts, rows=ids)
    in_rows, in_columns = counts.rows.isin(known).mean(), counts.columns.isin(known).mean()
    if in_rows == in_columns == 1:
        raise InputError(
            f"Both the rows and the columns of {counts.path} are named like the spots of {coordinates_file.name}. "
            "Give the genes names of their own."
        )
    if in_rows == in_columns == 0:
        raise InputError(
            f"Neither the rows ({counts.rows[0]!r}, ...) nor the columns ({counts.columns[0]!r}, ...) of {counts.path} "
            f"are named like the spots of {coordinates_file} ({known[0]!r}, ...). Use the same names in both."
        )
    return counts.transposed() if in_columns > in_rows else counts


def _repeats_an_axis(counts: CountTable, positions: np.ndarray) -> np.ndarray:
    """A lone x, y or z could be a gene. It is not if its values are the spots' positions, or the rows' numbers."""
    found = np.zeros(len(counts.columns), dtype=bool)
    row_numbers = np.arange(len(positions))
    for column in np.flatnonzero(counts.columns.str.lower().isin(["x", "y", "z"])):
        values = counts.table(np.arange(len(found)) == column).annotations().iloc[:, 0]
        found[column] = not pd.api.types.is_numeric_dtype(values) or any(
            axis.any() and np.allclose(values, axis, rtol=1e-4) for axis in (*positions.T, row_numbers, row_numbers + 1)
        )
    return found
