"""Small paired data for the tests of the GPLVM."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from mudata import MuData

import stgp

QUIET = [
    pytest.mark.filterwarnings("ignore::FutureWarning:mudata"),
    pytest.mark.filterwarnings("ignore:.*(not unique|[Dd]uplicate|zarr v|Zarr format).*"),
]
predict = stgp.tl.predict_gplvm


def paired(n=120, seed=0):
    """RNA and protein counts of four cell types that each vary along one axis."""
    model, rng = np.random.default_rng(7), np.random.default_rng(seed)
    types, state = rng.integers(4, size=n), rng.normal(size=(n, 1))
    mods = {}
    for name, width, level in [("rna", 60, 0.5), ("prot", 8, 2.5)]:
        log_mean = level + model.normal(size=(4, width))[types] + 0.3 * state * model.normal(size=width)
        counts = rng.poisson(np.exp(log_mean + 0.3 * rng.normal(size=(n, 1))) * rng.gamma(20, 0.05, (n, width)))
        var = pd.DataFrame(index=[f"rna/é{p}" if name == "rna" else f"CD{p}" for p in range(width)])
        mods[name] = AnnData(counts.astype(np.float32), pd.DataFrame(index=[f"c{i}" for i in range(n)]), var)
    data = MuData(mods)
    data.obs["type"] = types
    return data


def single(n=120, seed=0):
    data = paired(n, seed)
    adata = data["rna"].copy()
    adata.obsm["protein"] = data["prot"].to_df()
    return adata


def only(data, name):
    return MuData({name: data[name].copy()})


def fit(data, max_epochs=3, **options):
    assert stgp.tl.fit_gplvm(data, max_epochs=max_epochs, progress=False, device="cpu", **options) is None
    return data


def latent(data, **options):
    return fit(data, **options).obsm["X_gplvm"]


def clr(counts):
    return np.log1p(counts) - np.log1p(counts).mean(1, keepdims=True)


def log_normalized(counts, total):
    return np.log1p(counts / counts.sum(1, keepdims=True) * total)
