"""One latent map of cells from several modalities."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from anndata import AnnData
from mudata import MuData

from stgp._core.gp.spectral import SPECTRAL_KERNELS
from stgp._core.models.gplvm.fit import Sizes, fit
from stgp._core.models.gplvm.view import LIKELIHOODS
from stgp._core.runtime import isolated, pick_device
from stgp._data.gplvm.encode import ViewEncoder
from stgp._data.gplvm.record import save_gplvm
from stgp._data.gplvm.transform import TRANSFORMS
from stgp._data.gplvm.views import check_linked, kind_of, pick_views, read_view
from stgp._data.lookup import UnknownNameError, suggest
from stgp._data.options import Seed, as_seed, check_choice, check_count
from stgp._data.store import check_target

_Data = TypeVar("_Data", AnnData, MuData)
_MAX_LATENT = 50


def fit_gplvm(
    data: _Data,
    *,
    views: str | Iterable[str] | None = None,
    n_latent: int = 2,
    transform: str | Mapping[str, str | None] | None = "auto",
    kernel: str = "ngsm",
    likelihood: str | Mapping[str, str] = "gaussian",
    max_epochs: int | None = None,
    device: str = "auto",
    rng: Seed = 0,
    progress: bool = True,
    key_added: str = "gplvm",
    copy: bool = False,
) -> _Data | None:
    """Place cells in one latent space from several modalities, with a multi-view GPLVM (NG-MVLVM).

    Modalities are aligned by cell name. A cell lacks a view if it is absent from that modality, if its
    whole row is NaN, or if it has no counts there; it is placed by the views that it has.

    Parameters
    ----------
    data
        A MuData, or an AnnData.
    views
        For a MuData, modality names (default: all). For an AnnData, `"X"` (the default), layers and `obsm` keys.
    n_latent
        The dimension of the latent space: 2 for a map, about 10 for prediction or clustering. At most 50.
    transform
        `"auto"` picks for each view among `"log_normalize"` (RNA counts), `"clr"` (protein counts), `"tfidf"`
        (ATAC), `"log"` (intensities) and `None` (the values as given). A dict sets it for the views that it names.
    kernel
        `"ngsm"`, the non-stationary spectral mixture; `"sm"`, the stationary one; or `"rbf"`.
    likelihood
        `"gaussian"`, or for raw counts `"nb"` or `"poisson"`, which take no transform. A dict sets it for the
        views that it names.
    max_epochs
        The most passes over the data in each stage of the fit. By default it stops when converged.
    device
        `"auto"` (CUDA if present), `"cpu"`, `"cuda"` or `"cuda:N"`.
    rng
        A seed or a NumPy generator.
    progress
        Whether to show a progress bar.
    key_added
        The name of the fit, which replaces `gplvm` below.
    copy
        Whether to annotate a copy instead of `data`.

    Returns
    -------
    The annotated copy if `copy=True`, else `None`. It writes

    `obsm["X_gplvm"]`, `obsm["gplvm_sd"]`
        The posterior mean and sd of each cell's position, cells by `n_latent`.
    `uns["gplvm"]`
        The fitted model. `["params"]` holds the settings, with each view's transform, and
        `["history"]["loss"]` the loss of each epoch.
    """
    container, names = kind_of(data), pick_views(data, views)
    check_target(data, key_added, "gplvm", {"obsm": [f"X_{key_added}", f"{key_added}_sd"]}, copy=copy)
    if copy and container == "MuData" and data.isbacked:
        raise ValueError("A backed MuData cannot be copied. Read it with backed=False, or pass copy=False.")
    check_count("n_latent", n_latent)
    if n_latent > _MAX_LATENT:
        raise ValueError(f"n_latent must be at most {_MAX_LATENT}, not {n_latent}.")
    check_count("max_epochs", max_epochs, optional=True)
    check_choice("kernel", kernel, SPECTRAL_KERNELS)
    likelihoods = _per_view("likelihood", likelihood, names, "gaussian", LIKELIHOODS)
    transforms = _per_view("transform", transform, names, "auto", ("auto", *TRANSFORMS))
    for name in names:
        if likelihoods[name] != "gaussian" and transforms[name] not in ("auto", "none"):
            raise ValueError(
                f"The view {name!r} has likelihood={likelihoods[name]!r}, which models raw counts, so it cannot have "
                f"transform={transforms[name]!r} too. Drop one of the two."
            )
    picked, seed = pick_device(device), as_seed(rng)

    encoders, tensors = [], []
    for name in names:
        raw = read_view(data, name)
        encoders.append(ViewEncoder.fit(raw, transforms[name], likelihoods[name]))
        tensors.append(encoders[-1].encode(raw))
        del raw  # a large view need not outlive its scores
    check_linked(names, np.stack([view.observed_n.numpy() > 0 for view in tensors]))

    sizes = Sizes(kernel, int(n_latent))
    with isolated(seed, picked):
        counts = {v: encoders[v].count_likelihood(view) for v, view in enumerate(tensors) if view.counts is not None}
        fitted = fit(tensors, counts, sizes, picked, max_epochs=max_epochs, progress=progress)
    params = {
        "container": container,
        "views": names,
        "n_latent": sizes.n_latent,
        "transform": {e.name: e.transform.name if e.likelihood == "gaussian" else "none" for e in encoders},
        "kernel": kernel,
        "likelihood": likelihoods,
        "form": fitted.form,
        "max_epochs": max_epochs,
        "device": str(picked),
        "rng": seed,
    }
    return save_gplvm(data, key_added, fitted, sizes, encoders, params, copy)


def _per_view(option: str, value: object, names: list[str], default: str, choices: tuple[str, ...]) -> dict[str, str]:
    given: Mapping[str, Any] = value if isinstance(value, Mapping) else dict.fromkeys(names, value)
    for name in given:
        if name not in names:
            raise UnknownNameError(f"{option} names {name!r}, which is not among the views. {suggest(name, names)}")
    chosen = {name: given.get(name, default) for name in names}
    chosen = {name: "none" if choice is None and "none" in choices else choice for name, choice in chosen.items()}
    for choice in chosen.values():
        check_choice(option, choice, choices)
    return chosen
