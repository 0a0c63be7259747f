"""Groups of spots, from one or more columns of `obs`."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from stgp._data.covariates import as_categories, as_numbers
from stgp._data.lookup import as_names, get_entry


def read_groups(adata: AnnData, by: str | Iterable[str], name: str = "adata") -> tuple[np.ndarray, pd.DataFrame]:
    """Each spot's group, or −1 where a label is missing; and a row for each group that occurs, with its labels."""
    columns = list(dict.fromkeys(as_names(by)))
    if not columns:
        raise ValueError(f"by must name at least one column of {name}.obs.")
    codes, levels = zip(*(_labels(adata, column, name) for column in columns), strict=True)
    code_nc = np.column_stack(codes)
    if not (labelled_n := (code_nc >= 0).all(1)).any():
        raise ValueError(f"No spot has a label in {' and '.join(map(repr, columns))}. Fill some in.")
    code_gc, labelled_groups = np.unique(code_nc[labelled_n], axis=0, return_inverse=True)
    group_n = np.full(adata.n_obs, -1)
    group_n[labelled_n] = labelled_groups.ravel()
    table = pd.DataFrame({c: pd.Categorical.from_codes(code_gc[:, k], levels[k]) for k, c in enumerate(columns)})
    # Joined as by `scanpy.get.aggregate`, unless labels that hold underscores would then collide.
    names = pd.Index(["_".join(labels) for labels in table.itertuples(index=False)])
    if not names.is_unique:
        names = pd.Index([repr(tuple(labels)) for labels in table.itertuples(index=False)])
    return group_n, table.set_axis(names)


def _labels(adata: AnnData, column: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    values, where = get_entry(adata.obs, column, f"{name}.obs"), f"{name}.obs[{column!r}]"
    if pd.api.types.is_float_dtype(values):
        known = as_numbers(values.dropna())
        if not (np.isfinite(known) & (known == known.round())).all():
            raise ValueError(f"{where} holds measurements, not labels. Cut it into groups first, with pandas.cut.")
        # Whole numbers turn into floats as soon as one is missing.
        values = values.astype("Int64")
    return as_categories(values, where)
