"""The sample sheet's other columns, put into `obs`."""

import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from stgp._io.sheet import Annotations, free_name


def add_sheet_columns(
    adata: AnnData, rows: Sequence[Annotations], row_n: np.ndarray, read_by_fit: Collection[str]
) -> None:
    """Give each spot its slide's row of the sheet. Of two different columns with one name, both are kept."""
    for name in rows[0]:
        cells = [row[name] for row in rows]
        is_label = any(cell is None or isinstance(cell, str) for cell in cells)
        values = (pd.Categorical(cells) if is_label else np.array(cells))[row_n]
        if name not in adata.obs or _as_text(adata.obs[name]) == _as_text(pd.Series(values)):
            adata.obs[name] = values
        elif name in read_by_fit and adata.obs[name].nunique() > 1:
            other = free_name(f"{name}_in_sheet", [*adata.obs, *rows[0]])
            adata.obs[other] = values
            warnings.warn(f"The fit uses the slide's own obs[{name!r}]. The sheet's is {other!r}.", stacklevel=1)
        else:
            other = free_name(f"{name}_in_input", [*adata.obs, *rows[0]])
            adata.obs[other], adata.obs[name] = adata.obs[name], values
            if (colours := adata.uns.pop(f"{name}_colors", None)) is not None:
                adata.uns[f"{other}_colors"] = colours
            warnings.warn(f"The slide's own obs[{name!r}] has other values, and is kept as {other!r}.", stacklevel=1)


def _as_text(column: pd.Series) -> list[str]:
    return [str(value) for value in column]
