import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from stgp._core.analysis.domains import belief_in_structure, find_domains
from stgp._core.analysis.modules import by_falling_size
from stgp._data.mogp.view import FitView
from stgp._data.options import Seed, as_seed, check_count
from stgp._data.store import annotate, check_name, check_not_the_users
from stgp._fitted.mogp.embeddings import spatial_share
from stgp._fitted.mogp.model import FittedMOGP

MAX_DOMAINS = 200


def domains(
    adata: AnnData, n_domains: int | None = None, *, key_added: str | None = None, rng: Seed = 0, key: str = "mogp"
) -> None:
    """Divide the tissue into domains, from the part of the embedding that is smooth in space.

    The domains are the consensus of 12 Gaussian mixtures, with their borders redrawn under a prior that neighbours
    agree.

    Parameters
    ----------
    adata
        Fitted by :func:`fit_mogp`. Slides of one fit share their domains.
    n_domains
        At most 200. By default the number from 2 to 20 beyond which a further domain explains little.
    key_added
        Replaces `mogp_domain` in every key below. The name of a column of your own is refused.
    rng
        The seed.
    key
        The fit's `key_added`.

    Returns
    -------
    Nothing. It writes:

    `obs["mogp_domain"]`
        Categories `"0"`, `"1"`, ... by falling size.
    `obs["mogp_domain_confidence"]`
        From 0 to 1: the probability of the spot's domain, times the share of the mixtures that agree. It is low at
        borders and where the division is a matter of chance. On a slide without spatial structure it is that of a
        guess, and there is a warning. It is not the probability of matching an annotation.

    Examples
    --------
    >>> import stgp
    >>> adata = stgp.datasets.simulate(300, 30)
    >>> stgp.tl.fit_mogp(adata, progress=False)
    >>> stgp.tl.domains(adata, 5)
    >>> list(adata.obs["mogp_domain"].cat.categories)
    ['0', '1', '2', '3', '4']
    """
    view, seed = FitView(adata, key), as_seed(rng)
    name = f"{key}_domain" if key_added is None else key_added
    check_name(name)
    if name != f"{key}_domain":
        check_not_the_users(adata, name, {"obs": [name, f"{name}_confidence"]})
    check_count("n_domains", n_domains, maximum=MAX_DOMAINS, optional=True)
    if n_domains is not None and n_domains > adata.n_obs:
        raise ValueError(f"n_domains={n_domains} is more than the {adata.n_obs} spots. Ask for fewer.")
    # In the fit's order, so that today's does not matter.
    rows, table = np.argsort(view.spots, kind="stable"), view.layout.spots
    tissue_nj, spots = view.embedding(f"X_{key}_spatial")[rows], view.spots[rows]
    belief = belief_in_structure(spatial_share(FittedMOGP.load(view), spots), len(spots))
    if belief < 0.5:
        warnings.warn(
            "The fit shows little or no spatial structure: neighbouring spots are hardly more alike than any two, so "
            "the domains are arbitrary and their confidence is low. Check that the coordinates belong to these rows.",
            UserWarning,
            stacklevel=2,
        )
    count = n_domains and int(n_domains)
    domain_n, confidence_n = find_domains(tissue_nj, table.position[spots], table.library[spots], count, seed)
    # Without structure, a domain is no better than a guess.
    confidence_n *= belief + (1 - belief) / (domain_n.max() + 1)
    domain_n, back = by_falling_size(domain_n), np.argsort(rows)
    labels = pd.Categorical.from_codes(domain_n[back], [str(k) for k in range(domain_n.max() + 1)])
    annotate(adata, key, {"obs": {name: labels, f"{name}_confidence": confidence_n[back].astype(np.float32)}})
    # Plots refuse a palette that was made for another number of domains.
    if len(adata.uns.get(f"{name}_colors", labels.categories)) != len(labels.categories):
        del adata.uns[f"{name}_colors"]
