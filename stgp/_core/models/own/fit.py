"""Find each gene's own pattern in what the shared columns leave over, once those are trained."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from stgp._core.likelihoods.distributions import MAX_LOG_MEAN
from stgp._core.likelihoods.genewise import GeneLikelihood
from stgp._core.models.own.patterns import OwnPatterns, SlidePatterns
from stgp._core.models.own.search import find_fold_changes
from stgp._core.models.own.settings import SETTINGS
from stgp._core.models.own.share import pearson_residuals, unexplained_by, unexplained_by_other_genes
from stgp._core.models.own.tiling import Tiling
from stgp._core.observations import Observations

_BLOCK_ENTRIES = 2**18


@dataclass(frozen=True)
class SharedFit:
    """The trained model, in which f = states · loadings."""

    likelihood: GeneLikelihood
    loc_nj: torch.Tensor
    sd_nj: torch.Tensor
    loading_pj: torch.Tensor
    loading_variance_pj: torch.Tensor


class TileSums(NamedTuple):
    """Each entry is weighted by its mean over its variance, which makes the sums of counts about Poisson."""

    counts_tp: torch.Tensor
    expected_tp: torch.Tensor
    exposure_tp: torch.Tensor
    state_tj: torch.Tensor  # summed, over the square root of the tile's depth, like a Pearson residual


@torch.no_grad()
def fit_own_patterns(data: Observations, shared: SharedFit, *, shaped_the_states: bool) -> OwnPatterns:
    """Also lowers each gene's dispersion by the variance that its pattern took over.

    `shaped_the_states` says whether these genes were among those that the spots' states were inferred from.
    """
    slides = {}
    unexplained_p, pattern_p, absorbed_p, weight_p = torch.zeros(4, data.n_genes)
    for library in data.library_n.unique().tolist():
        spots_n = (data.library_n == library).nonzero()[:, 0]
        if (tiling := Tiling.of(data.position_nd[spots_n])) is None:
            continue
        sums = sum_over_tiles(data, shared, spots_n, tiling)
        fold_tp, square_tp, evidence_p = find_fold_changes(tiling, sums.counts_tp, sums.expected_tp)
        if len(gene_o := evidence_p.nonzero()[:, 0]):
            fold_to = fold_tp[:, gene_o]
            sd_to = (square_tp[:, gene_o] - fold_to.square()).clamp_min(0).sqrt()
            slides[library] = SlidePatterns(tiling.centre_td, gene_o, fold_to, sd_to)
        absorbed_p += (sums.expected_tp * (square_tp - 2 * fold_tp + 1)).sum(0)
        weight_p += sums.expected_tp.sum(0)

        pattern_tp = pearson_residuals(sums.expected_tp * fold_tp, sums.exposure_tp)
        pattern_p += pattern_tp.square().sum(0) + SETTINGS.faint_pattern * len(tiling)
        if shaped_the_states:
            observed_tp = pearson_residuals(sums.counts_tp, sums.exposure_tp)
            unexplained_p += unexplained_by_other_genes(pattern_tp, observed_tp, shared.loc_nj.shape[1] + 8)
        else:
            unexplained_p += unexplained_by(pattern_tp, sums.state_tj[:, : len(tiling) // 4])
    _lower_dispersion(shared.likelihood, absorbed_p / weight_p.clamp_min(1e-12))
    return OwnPatterns(slides, unexplained_p / pattern_p.clamp_min(1e-12))


def sum_over_tiles(data: Observations, shared: SharedFit, spots_n: torch.Tensor, tiling: Tiling) -> TileSums:
    likelihood, variance_pj = shared.likelihood, shared.loading_variance_pj
    # The product of these with a spot's mean, variance and squared mean is E f + Var f / 2.
    right_pk = torch.cat([shared.loading_pj, (shared.loading_pj.square() + variance_pj) / 2, variance_pj / 2], dim=1)
    overdispersion_p, log_kept_p = likelihood.overdispersion(), (-likelihood.gate()).log1p()
    tile_n, size_n = tiling.tile_of(data.position_nd[spots_n]), data.offset_n.exp()
    counts_tp, expected_tp, exposure_tp = torch.zeros(3, len(tiling), data.n_genes)
    step = max(16, _BLOCK_ENTRIES // data.n_genes)
    for spots_b, tile_b in zip(spots_n.split(step), tile_n.split(step), strict=True):
        counts_bp, observed_bp = data.dense(spots_b)
        loc_bj = shared.loc_nj[spots_b]
        left_bk = torch.cat([loc_bj, shared.sd_nj[spots_b].square(), loc_bj.square()], dim=1)
        eta_bp = likelihood.baseline(data.design_nc[spots_b]).add_(log_kept_p).addmm_(left_bk, right_pk.T)
        mean_bp = eta_bp.add_(data.offset_n[spots_b, None]).clamp_max_(MAX_LOG_MEAN).exp_()
        weight_bp = observed_bp / (overdispersion_p * mean_bp).add_(1)
        expected_tp.index_add_(0, tile_b, mean_bp.mul_(weight_bp))
        ceiling_bp = mean_bp.mul_(SETTINGS.outlier_ratio).add_(SETTINGS.outlier_floor)
        counts_tp.index_add_(0, tile_b, counts_bp.mul_(weight_bp).clamp_max_(ceiling_bp))
        exposure_tp.index_add_(0, tile_b, weight_bp.mul_(size_n[spots_b, None]))
    states_nj = size_n[spots_n, None] * torch.nn.functional.pad(shared.loc_nj[spots_n], (1, 0), value=1.0)
    state_tj = torch.zeros(len(tiling), states_nj.shape[1]).index_add_(0, tile_n, states_nj)
    return TileSums(counts_tp, expected_tp, exposure_tp, state_tj * (state_tj[:, :1] + 1e-6).rsqrt())


def _lower_dispersion(likelihood: GeneLikelihood, absorbed_p: torch.Tensor) -> None:
    """Variances of independent factors combine as (1 + a)(1 + b). The estimate is rough, so a quarter always stays."""
    dispersion_p = likelihood.log_r().neg().exp()
    lowered_p = torch.maximum((1 + dispersion_p) / (1 + absorbed_p) - 1, dispersion_p / 4)
    likelihood.log_r_p.copy_(torch.where(absorbed_p > 0, -lowered_p.log(), likelihood.log_r_p))
