from typing import Any

import numpy as np
from anndata import AnnData

from stgp._data.memory import check_memory
from stgp._data.mogp.genes import GeneChoice
from stgp._data.mogp.targets import read_targets
from stgp._data.mogp.view import FitView
from stgp._data.options import Seed, as_seed, check_count
from stgp._fitted.mogp.model import FittedMOGP

_MAX_SAMPLES = 100_000


def sample_mogp(
    adata: AnnData,
    at: Any = None,
    *,
    genes: GeneChoice = None,
    library: Any = None,
    n_samples: int = 100,
    rng: Seed = 0,
    key: str = "mogp",
) -> np.ndarray:
    """Draw observations from the posterior predictive distribution, noise included.

    Within a sample, the genes of a place vary together. In the split form, places are drawn
    independently of each other, given the genes' loadings.

    Parameters
    ----------
    adata, at, genes, library, key
        As in :func:`predict_mogp`.
    n_samples
        The number of draws, at most 100,000.
    rng
        The seed.

    Returns
    -------
    An array of samples by places by genes.

    Examples
    --------
    >>> import stgp
    >>> adata = stgp.datasets.simulate(300, 30)
    >>> stgp.tl.fit_mogp(adata, progress=False)
    >>> stgp.tl.sample_mogp(adata, genes=["gene_0", "gene_1"], n_samples=50).shape
    (50, 300, 2)
    """
    check_count("n_samples", n_samples)
    view = FitView(adata, key)
    outputs = view.fitted(genes)[1]
    targets = read_targets(view, at, library)
    remedy = "Ask for fewer samples, fewer genes with genes=, or fewer places."
    # Beside the result, a few copies of one sample are in the works.
    check_memory((n_samples + 4, len(targets), len(outputs)), remedy, what="The samples")
    check_count("n_samples", n_samples, maximum=_MAX_SAMPLES)
    return FittedMOGP.load(view).sample(targets, outputs, n_samples, as_seed(rng))
