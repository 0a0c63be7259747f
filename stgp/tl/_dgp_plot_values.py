"""What the plots of a deep GP draw. All inference for them happens here."""

from typing import NamedTuple

import numpy as np
import torch
from anndata import AnnData

from stgp._data.dgp.design import Design, Table
from stgp._data.dgp.record import Fit
from stgp._data.lookup import get_entry
from stgp._data.matrix import evenly
from stgp._data.store import load_fit
from stgp.tl._mogp_plot_values import SdMap

_MAX_CALIBRATION_ROWS = 20_000


def dgp_design(adata: AnnData, key: str) -> Design:
    return Design.from_uns(load_fit(adata, key, "dgp")["design"])


class TargetCalibration(NamedTuple):
    """For two classes `value_n` is the predicted probability of the second, and else the PIT of `y_n`."""

    label: str
    two_classes: bool
    value_n: np.ndarray
    y_n: np.ndarray


def dgp_calibration(adata: AnnData, test: AnnData | None, layer: str | None, key: str) -> TargetCalibration:
    fit, rows = Fit.load(adata, key, torch.device("cpu")), adata if test is None else test
    table = fit.read(rows, with_target=True, layer=layer, name="adata" if test is None else "test").known()
    if len(table.y_n) == 0:
        raise ValueError(f"The target {fit.design.target.name!r} is missing in every row.")
    table = table.rows(evenly(len(table.y_n), _MAX_CALIBRATION_ROWS))
    prediction, target = fit.predict(table), fit.design.target
    if target.likelihood == "bernoulli":
        return TargetCalibration(f"{target.name} = {target.classes[1]}", True, prediction.mean, table.y_n)
    return TargetCalibration(target.name, False, prediction.pit(table.y_n, np.random.default_rng(0)), table.y_n)


def dgp_spot_sd(adata: AnnData, key: str) -> np.ndarray:
    """The sd at each row with the noise left out; for counts, that of the log mean."""
    mean_n, sd_n = (get_entry(adata.obs, f"{key}_{name}", "adata.obs").to_numpy(float) for name in ("mean", "model_sd"))
    if dgp_design(adata, key).target.likelihood == "nb":  # from the moments of a log-normal, which frees it of depth
        return np.sqrt(np.log1p((sd_n / mean_n) ** 2))
    return sd_n


def dgp_sd_map(adata: AnnData, key: str) -> SdMap:
    """Covariates are unknown between the spots, so they are held at those of the most typical fitted row."""
    fit = Fit.load(adata, key, torch.device("cpu"))
    design, frame = fit.design, fit.design.frame
    assert frame is not None
    n_axes, n_place = frame.centre_ld.shape[1], next(iter(design.slices().values())).stop
    covariates_bc = fit.background_nd[:, n_place:]
    typical_d = fit.background_nd[np.square(covariates_bc - covariates_bc.mean(0)).sum(1).argmin()]

    def sd_map(coordinates: np.ndarray, library: str) -> np.ndarray:
        n, slide = len(coordinates), list(design.libraries).index(library)
        x_nd = np.tile(typical_d, (n, 1))
        x_nd[:, :n_axes] = frame.apply(coordinates, np.full(n, slide))
        x_nd[:, n_axes:n_place] = typical_d[n_axes:n_place].sum() * (np.arange(n_place - n_axes) == slide)
        prediction = fit.predict(Table(x_nd, np.full(n, np.nan), np.zeros(n, dtype=np.float32), np.ones(n)))
        return (prediction.latent_sd if design.target.likelihood == "nb" else prediction.model_sd)[:, None]

    return sd_map
