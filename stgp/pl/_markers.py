from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from stgp._data.contrast import Group, group_names
from stgp._data.lookup import positions
from stgp._data.markers import read_markers
from stgp._data.matrix import check_anndata
from stgp._data.options import check_count
from stgp.pl._colours import as_text
from stgp.pl._figure import one_panel
from stgp.pl._fits import pick_fit

_CELL_INCHES = 0.24


def markers(
    adata: AnnData,
    n_genes: int = 5,
    *,
    groups: Group | Iterable[Group] | None = None,
    key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each group's leading markers: their mean in every group, with a dot where they are significantly higher.

    Parameters
    ----------
    adata
        With the results of :func:`stgp.tl.markers`.
    n_genes
        At most this many for each group. Only genes that pass are drawn, so a group may have none.
    groups
        The groups whose markers to draw; by default all.
    key
        The `key_added` of the markers, or of their fit. By default `"mogp"`, or else the only fit.
    ax
        Where to draw.

    Returns
    -------
    The Axes.

    Examples
    --------
    >>> import stgp
    >>> adata = stgp.datasets.simulate(300, 40)
    >>> stgp.tl.fit_mogp(adata, max_epochs=2, progress=False)
    >>> stgp.tl.markers(adata, "domain")
    >>> stgp.pl.markers(adata, 3).get_ylabel()
    'domain'
    """
    check_anndata(adata)
    check_count("n_genes", n_genes)
    table, params = read_markers(adata, pick_fit(adata, None, ("mogp",))[0] if key is None else key)
    names = pd.Index(table["group"].unique())
    chosen = names if groups is None else names[positions(group_names(groups), names, "group", "the markers")]
    # A name that several genes share cannot be matched between the groups' rankings.
    table = table[~table.duplicated(["group", "gene"], keep=False)]
    leading = table[(table["score"] > 0) & table["group"].isin(chosen)].groupby("group", sort=False).head(n_genes)
    genes = leading["gene"].unique()
    if len(names) == 1:  # alone, a group would be the highest in every gene
        rest = table.assign(group=f"not {names[0]}", mean_group=table["mean_reference"], score=0.0)
        table, names = pd.concat([table, rest]), pd.Index([names[0], f"not {names[0]}"])
    mean_gp, score_gp = (
        table.pivot(index="group", columns="gene", values=name).reindex(index=names, columns=genes).to_numpy(float)
        for name in ("mean_group", "score")
    )

    ax = one_panel(ax, max(4.5, 2.2 + _CELL_INCHES * len(genes)), max(2.8, 1.7 + _CELL_INCHES * len(names)))
    ax.set_yticks(range(len(names)), [as_text(name) for name in names])
    ax.set_xticks(range(len(genes)), [as_text(gene) for gene in genes], rotation=90, fontstyle="italic", fontsize=9)
    ax.set(ylabel=as_text(params["groupby"]), ylim=(len(names) - 0.5, -0.5))
    if len(genes) == 0:
        ax.text(0.5, 0.5, f"No gene is higher at q < {params['fdr']:g}.", ha="center", transform=ax.transAxes)
        return ax
    image = ax.imshow(mean_gp / np.nanmax(mean_gp, axis=0), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="mean over the highest", pad=0.015, fraction=0.05)
    rows, columns = np.nonzero(score_gp > 0)
    ax.scatter(columns, rows, 16, "white", edgecolors="black", linewidths=0.6)
    ax.set_title(f"dots: higher than the rest at q < {params['fdr']:g}", fontsize=9, loc="right")
    return ax
