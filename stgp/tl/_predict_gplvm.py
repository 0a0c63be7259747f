"""New cells placed in a fitted latent space, and one modality predicted from others."""

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData

from stgp._core.models.gplvm.predict import predict
from stgp._core.runtime import isolated, pick_device
from stgp._data.gplvm.record import load_gplvm
from stgp._data.gplvm.views import available_views, kind_of, read_view
from stgp._data.lookup import UnknownNameError, suggest
from stgp._data.memory import check_memory


def predict_gplvm(
    data: AnnData | MuData, query: AnnData | MuData, *, view: str, key: str = "gplvm", device: str = "auto"
) -> AnnData:
    """Place cells in the latent space of :func:`fit_gplvm` without refitting, and predict one view for them.

    Parameters
    ----------
    data
        The object that was fitted.
    query
        Cells of the same kind of object, with any of the fit's views, prepared as the fitted ones were. Every
        view that it has is used, `view` included. Features are matched by name.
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
    """
    stored, picked = load_gplvm(data, key), pick_device(device)
    names = stored.names
    if not isinstance(view, str) or view not in names:
        raise UnknownNameError(f"The fit has no view {view!r}. {suggest(view, names)}")
    if (kind := kind_of(query, "query")) != stored.container:
        wrap = f" Wrap it as MuData({{{names[0]!r}: query}}), under the name of its view." if kind == "AnnData" else ""
        raise TypeError(f"query must be of the kind that was fitted, {stored.container}, not {kind}.{wrap}")
    # An AnnData that holds only obsm views may have an X of no columns.
    given = [name for name in available_views(query) if name in names and (name != "X" or query.n_vars > 0)]
    if not given or query.n_obs == 0:
        raise ValueError(
            f"query has no cells with any of the fit's views ({', '.join(map(repr, names))}). "
            "Give it at least one, under the same name."
        )
    target, encoder = names.index(view), stored.encoder(view)
    shape = (query.n_obs, len(encoder.features))
    check_memory((2, *shape), "Predict for fewer cells at a time.")
    evidence = {}
    for index, name in enumerate(names):
        if name in given:
            evidence[index] = stored.encoder(name).evidence(read_view(query, name, "query"))

    depth_n = np.full(query.n_obs, np.nan)
    if target in evidence and (own := evidence[target].data).counts is not None:
        depth_n = np.where(own.observed_n.numpy() > 0, own.counts.depth_n.numpy(), np.nan)
    mean_np, sd_np = np.empty(shape, dtype=np.float32), np.empty(shape, dtype=np.float32)
    latents, latent_sds = [], []
    total = encoder.transform.median_total if encoder.transform.name == "log_normalize" else None
    with isolated(device=picked):
        for block in predict(stored.atlas(picked), evidence, target, torch.tensor(encoder.reduction.axes_pc), total):
            rows = block.rows_b.numpy()
            moments = block.mean_bp.cpu().numpy(), block.variance_bp.cpu().numpy()
            mean_np[rows], sd_np[rows] = encoder.decode(*moments, depth_n[rows])
            if not (finite := np.isfinite(sd_np[rows]).all(1)).all():
                cell = query.obs_names[rows[finite.argmin()]]
                raise ValueError(
                    f"The cell {cell!r} lies too far from all fitted cells. Look for extreme values in it."
                )
            latents.append(block.latent_bd.cpu().numpy())
            latent_sds.append(block.latent_sd_bd.cpu().numpy())
    return AnnData(
        mean_np,
        obs=pd.DataFrame(index=query.obs_names.copy()),
        var=pd.DataFrame(index=pd.Index(encoder.features)),
        layers={"sd": sd_np},
        obsm={f"X_{key}": np.concatenate(latents), f"{key}_sd": np.concatenate(latent_sds)},
        uns={"view": view, "transform": str(stored.record["params"]["transform"][view])},
    )
