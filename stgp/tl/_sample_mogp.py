from typing import Any

import numpy as np
from anndata import AnnData

from stgp._data.memory import check_memory
from stgp._data.mogp.genes import GeneChoice
from stgp._data.mogp.targets import SizeChoice, read_targets
from stgp._data.mogp.view import FitView
from stgp._data.options import Seed, as_seed, check_count
from stgp._fitted.mogp.model import FittedMOGP

_MAX_SAMPLES = 100_000
# Beside the result, for each place: copies of one sample, and of its state in the solver.
_WORKING_SAMPLES, _WORKING_STATES = 4, 20


def sample_mogp(
    adata: AnnData,
    at: Any = None,
    *,
    genes: GeneChoice = None,
    library: Any = None,
    n_samples: int = 100,
    noise: bool = True,
    size_factor: SizeChoice = "own",
    rng: Seed = 0,
    key: str = "mogp",
) -> np.ndarray:
    """Draw from the posterior, jointly over places and genes.

    Each sample is one whole slide that could be true, so any function of a sample, such as a sum over a region, has
    the right spread over the samples. The cost is linear in places.

    Parameters
    ----------
    adata, at, genes, library, size_factor, key
        As in :func:`predict_mogp`.
    n_samples
        The number of draws, at most 100,000.
    noise
        `True` draws observations. `False` draws their expected values, whose quantiles are the intervals of
        :func:`predict_mogp`.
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
    targets = read_targets(view, at, library, size_factor)
    remedy = "Ask for fewer samples, fewer genes with genes=, or fewer places."
    n_values = (n_samples + _WORKING_SAMPLES) * len(outputs) + _WORKING_STATES * int(view.layout.params["n_latent"])
    check_memory((len(targets), n_values), remedy, what="The samples")
    check_count("n_samples", n_samples, maximum=_MAX_SAMPLES)
    return FittedMOGP.load(view).sample(targets, outputs, n_samples, noise=bool(noise), seed=as_seed(rng))
