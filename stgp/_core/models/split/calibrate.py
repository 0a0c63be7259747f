"""Fit the weights of the mixture for new places, on spots that are held out after the fact."""

import torch

from stgp._core.gp.vecchia import NeighbourPrior
from stgp._core.models.split.mixture import bounded_parameters, mixture_weights
from stgp._core.models.split.posterior import N_KRIGED, N_NEAR, SplitPosterior, States, gaussian_moments
from stgp._core.observations import Observations
from stgp._core.places import Places

_HELD_SHARE, _MAX_HELD = 0.12, 800
_MAX_GENES = 192
_GAP_RANGE = (8, 160)
_SOLVER_STEPS = 6
_OBSERVATIONS_PER_SPOT = 5


def without_spots(
    prior: NeighbourPrior, loc_nj: torch.Tensor, sd_nj: torch.Tensor, held_n: torch.Tensor, n_steps: int = _SOLVER_STEPS
) -> torch.Tensor:
    """The posterior means had some spots' counts not been seen, by conjugate gradients.

    Each spot's likelihood is taken as the Gaussian that q implies: its precision is q's less the prior's.
    """
    diagonal_nj = prior.diagonal_gn.T[:, prior.group_j]
    own_nj = (sd_nj.square().reciprocal() - diagonal_nj).clamp_min_(0).mul_(~held_n[:, None])
    residual_nj = prior.precision_times(loc_nj).mul_(-1.0 * held_n[:, None])
    diagonal_nj += own_nj
    loc_nj, direction_nj, last_j = loc_nj.clone(), torch.zeros_like(loc_nj), torch.ones_like(loc_nj[0])
    for _ in range(n_steps):
        scaled_nj = residual_nj / diagonal_nj
        size_j = (residual_nj * scaled_nj).sum(0) + 1e-20
        direction_nj, last_j = scaled_nj.addcmul_(direction_nj, size_j / last_j), size_j
        image_nj = prior.precision_times(direction_nj).addcmul_(own_nj, direction_nj)
        step_j = size_j / ((direction_nj * image_nj).sum(0) + 1e-20)
        loc_nj.addcmul_(direction_nj, step_j)
        residual_nj.addcmul_(image_nj, -step_j)
    return loc_nj


def pick_held(n_spots: int) -> torch.Tensor:
    """The last spots of a random order."""
    return torch.arange(n_spots) >= n_spots - min(_MAX_HELD, int(_HELD_SHARE * n_spots))


def fit_mixture(posterior: SplitPosterior, data: Observations, held_m: torch.Tensor, loc_nj: torch.Tensor) -> None:
    """`loc_nj` are the means without the spots `held_m`. Each of those is predicted alone, and from across a gap."""
    if len(held_m) < 10:
        return
    with torch.no_grad():
        spots_m = held_m.repeat(2)
        places = Places(posterior.position_nd[spots_m], posterior.library_n[spots_m])
        index_mk, distance_mk = _neighbours(posterior, held_m)
        usable_m = index_mk[:, 0] >= 0
        if not usable_m.any():
            return
        kriged = posterior.krige(places, index_mk[:, :N_KRIGED], loc_nj)
        index_mk = index_mk.clamp_min(0)

        counts_mp, observed_mp = data.dense(held_m)
        loadings = posterior.loadings
        # Most of what can be gained lies in the genes that are both abundant and variable.
        worth_p = counts_mp.sum(0) * loadings[0].square().sum(1)
        genes = worth_p.topk(min(_MAX_GENES, data.n_genes)).indices
        counts_mp, observed_mp = counts_mp[:, genes].repeat(2, 1), observed_mp[:, genes].repeat(2, 1)

        def rates(states: States) -> torch.Tensor:
            return gaussian_moments(states, *(part[genes] for part in loadings)).log_mean_exp.clamp(-15, 15).exp()

        def states(spots: torch.Tensor) -> States:
            return States(loc_nj[spots], posterior.sd_nj[spots].square())

        likelihood = posterior.likelihood
        log_base_mp = likelihood.baseline(data.design_nc[spots_m], genes) + data.offset_n[spots_m, None]
        base_mp = log_base_mp.exp() * (1 - likelihood.gate(genes)) * (observed_mp & usable_m[:, None])
        counts_mp = counts_mp * usable_m[:, None]
        used_u, near_mk = index_mk.unique(return_inverse=True)
        table_up, kriged_mp = rates(states(used_u)), rates(kriged)
        slides = range(posterior.config["n_libraries"])
        anywhere_mp = torch.stack([rates(states(posterior.anywhere(k))).mean(0) for k in slides])[places.library_n]
        distance_mk, log_size_mk = distance_mk / posterior.spacing, posterior.log_size_n[index_mk]

    unbounded = torch.zeros_like(posterior.mixture.values, requires_grad=True)
    optimizer = torch.optim.LBFGS([unbounded], max_iter=12, max_eval=15, line_search_fn="strong_wolfe")

    def deviance(expected_mp: torch.Tensor) -> torch.Tensor:
        log_ratio_mp = (counts_mp.clamp_min(1) / expected_mp.clamp_min(1e-12)).log()
        return (expected_mp - counts_mp + counts_mp * log_ratio_mp).sum()

    # A spot's counts are far from independent, so it weighs as a few observations, whatever its depth.
    unit = deviance(base_mp * kriged_mp) / (_OBSERVATIONS_PER_SPOT * len(spots_m)) + 1e-9

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        weights = mixture_weights(bounded_parameters(unbounded), distance_mk, log_size_mk)
        rate_mp = torch.nn.functional.embedding_bag(near_mk, table_up, per_sample_weights=weights.near_mk, mode="sum")
        rate_mp = rate_mp + weights.kriged_m[:, None] * kriged_mp + weights.anywhere_m[:, None] * anywhere_mp
        loss = (deviance(base_mp * rate_mp) / unit + 0.5 * unbounded.square().sum()) / 100
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    if unbounded.isfinite().all():
        posterior.mixture.values.copy_(bounded_parameters(unbounded.detach()))


def _neighbours(posterior: SplitPosterior, held_m: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each held spot's nearest kept spots, then again for each, the nearest beyond a gap of random size."""
    low, high = _GAP_RANGE
    n_asked = int((N_NEAR + high) / (1 - 2 * _HELD_SHARE))
    index_mk, distance_mk = posterior.finder.nearest(
        posterior.position_nd[held_m], posterior.library_n[held_m], n_asked
    )
    dropped_mk = torch.isin(index_mk, held_m) | (index_mk < 0)
    rank_mk = dropped_mk.int().argsort(dim=1, stable=True)
    index_mk = index_mk.masked_fill(dropped_mk, -1).gather(1, rank_mk)
    distance_mk = distance_mk.masked_fill(dropped_mk, torch.inf).gather(1, rank_mk)
    gap_m = (low * (high / low) ** torch.rand(len(held_m))).long()
    column_mk = torch.cat([torch.zeros_like(gap_m), gap_m])[:, None] + torch.arange(N_NEAR)
    return index_mk.repeat(2, 1).gather(1, column_mk), distance_mk.repeat(2, 1).gather(1, column_mk)
