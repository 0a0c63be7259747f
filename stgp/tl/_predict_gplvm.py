"""New cells placed in a fitted latent space, and one modality predicted from others."""

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from stgp._core.runtime import pick_device
from stgp._data.gplvm.record import result_names
from stgp._data.gplvm.views import kind_of, pick_query_views, read_view
from stgp._data.lookup import UnknownNameError, suggest
from stgp._data.memory import check_memory
from stgp._fitted.gplvm.model import FittedGPLVM


def predict_gplvm(
    data: AnnData | MuData, query: AnnData | MuData, *, view: str, key: str = "gplvm", device: str = "auto"
) -> AnnData:
    """Place cells in the latent space of :func:`fit_gplvm` without refitting, and predict one view for them.

    Parameters
    ----------
    data
        The object that was fitted. Only its `uns[key]` is read, so it may have been subset or renamed since.
    query
        Cells of the same kind of object, with any of the fit's views, prepared as the fitted ones were. Every
        view that it has is used, `view` included. Views and features are matched by name. A view that is
        normalised by each cell's total needs enough of its features for that total to measure depth.
    view
        The view to predict.
    key
        The `key_added` of the fit.
    device
        `"auto"` (CUDA if present), `"cpu"`, `"cuda"` or `"cuda:N"`.

    Returns
    -------
    The cells of `query` by the fitted features of `view`. Nothing is written to `data` or `query`.

    `X`
        The expected value on the view's transformed scale, which `uns["transform"]` names. With a count
        likelihood, expected counts: at the cell's own total if it has the view, else at the fit's mean total.
    `layers["sd"]`
        The sd of a new measurement, noise included.
    `obsm["X_gplvm"]`, `obsm["gplvm_sd"]`
        The posterior mean and sd of each cell's position.

    References
    ----------
    Yang et al. (2025), NG-MVLVM, `arXiv:2502.08253 <https://arxiv.org/abs/2502.08253>`_.

    Examples
    --------
    >>> import stgp
    >>> adata = stgp.datasets.simulate(150, 40)
    >>> paired, new = adata[:100, :30].copy(), adata[100:, :30].copy()
    >>> paired.obsm["protein"] = adata[:100, 30:].to_df()
    >>> stgp.tl.fit_gplvm(paired, views=["X", "protein"], max_epochs=20, progress=False)
    >>> protein = stgp.tl.predict_gplvm(paired, new, view="protein")
    >>> protein.shape, protein.uns["transform"]
    ((50, 10), 'clr')
    """
    fitted, picked = FittedGPLVM.load(data, key), pick_device(device)
    names, container = list(fitted.encoders), fitted.params["container"]
    if not isinstance(view, str) or view not in names:
        raise UnknownNameError(f"The fit has no view {view!r}. {suggest(view, names)}")
    if (kind := kind_of(query, "query")) != container:
        wrap = f" Wrap it as MuData({{{names[0]!r}: query}}), under the name of its view." if kind == "AnnData" else ""
        raise TypeError(f"query must be of the kind that was fitted, {container}, not {kind}.{wrap}")
    features = {name: encoder.features for name, encoder in fitted.encoders.items()}
    given = pick_query_views(query, features, view)
    check_memory((2, query.n_obs, len(features[view]) + fitted.settings.n_latent), "Predict for fewer cells at a time.")
    views = {}
    for name in given:
        views[name] = fitted.encoders[name].encode_query(read_view(query, name, "query"))

    estimate = fitted.predict(views, view, picked)
    if not (finite_n := np.isfinite(estimate.sd.max(1))).all():
        cell = query.obs_names[finite_n.argmin()]
        raise ValueError(f"The cell {cell!r} lies too far from all fitted cells. Look for extreme values in it.")
    return AnnData(
        estimate.expected,
        obs=pd.DataFrame(index=query.obs_names.copy()),
        var=pd.DataFrame(index=pd.Index(features[view])),
        layers={"sd": estimate.sd},
        obsm=dict(zip(result_names(key), estimate.positions, strict=True)),
        uns={"view": view, "transform": str(fitted.params["transform"][view])},
    )
