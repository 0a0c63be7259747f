from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stgp._core.runtime import pick_device
from stgp._data.options import check_level
from stgp._fitted.dgp.model import EffectDraws, FittedDGP


def dgp_effects(
    adata: AnnData, *, position: bool = False, level: float = 0.9, key: str = "dgp", device: str = "auto"
) -> pd.DataFrame:
    """How much each covariate of :func:`fit_dgp` matters to the target, and in what way. Writes nothing.

    These are associations in the fitted rows, not causes. Covariates that track each other, or the position,
    share their credit in a way that the data may not settle.

    Parameters
    ----------
    adata
        The object that holds the fit.
    position
        Whether to give the position (coordinates and slide together) a row too, to compare the covariates
        with. A fit without covariates always has that row.
    level
        The probability that the intervals hold.
    key
        The `key_added` of the fit.
    device
        `"auto"` (CUDA if present), `"cpu"`, `"cuda"` or `"cuda:N"`.

    Returns
    -------
    One row a covariate, the most important first.

    `importance`, `importance_lower`, `importance_upper`
        The share of the target's variance that the covariate accounts for, interactions included, and its
        credible interval. A covariate of no use has an importance near zero, but never below.
    `grid`, `dependence`, `lower`, `upper`
        Arrays: up to 20 values of the covariate, or its categories; the mean prediction if every row had each of
        them (the partial dependence; counts at the median size factor); and its credible band. They are empty for
        the position and for an `obsm` entry of several columns.

    Examples
    --------
    >>> import stgp
    >>> adata = stgp.datasets.simulate(200, 10)
    >>> stgp.tl.fit_dgp(adata, "gene_0", covariates="true_size_factor", n_inducing=16, max_epochs=5, progress=False)
    >>> effects = stgp.tl.dgp_effects(adata, position=True)
    >>> sorted(effects.index)
    ['spatial', 'true_size_factor']
    >>> effects.loc["true_size_factor", "dependence"].shape
    (20,)
    """
    check_level(level)
    fit = FittedDGP.load(adata, key, pick_device(device))
    covariates = [covariate.name for covariate in fit.design.covariates]
    effects = fit.effects(covariates if covariates and not position else fit.design.slices())
    rows = [_summary(draws, level) for draws in effects.values()]
    table = pd.DataFrame(rows, index=pd.Index(list(effects), name="covariate"))
    return table.sort_values("importance", ascending=False, kind="stable")


def _summary(draws: EffectDraws, level: float) -> dict[str, Any]:
    tails = [(1 - level) / 2, (1 + level) / 2]
    importance_lower, importance_upper = np.quantile(draws.importance_s, tails)
    lower_g, upper_g = np.quantile(draws.dependence_sg, tails, axis=0)
    return {
        "importance": draws.importance_s.mean(),
        "importance_lower": importance_lower,
        "importance_upper": importance_upper,
        "grid": draws.grid_g,
        "dependence": draws.dependence_sg.mean(0),
        "lower": lower_g,
        "upper": upper_g,
    }
