"""Fitting: the collapsed form on a few thousand cells, then mini-batches if there are more cells or counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stgp._core.models.gplvm.collapsed import CollapsedGPLVM
from stgp._core.models.gplvm.minibatch import MinibatchGPLVM, MinibatchStepper
from stgp._core.models.gplvm.placement import AnchorPrior, anchor_prior_bytes
from stgp._core.models.gplvm.settings import GPLVMSettings
from stgp._core.models.gplvm.start import find_start
from stgp._core.models.gplvm.view import CountLikelihood, ViewGP
from stgp._core.stepper import AdamStepper
from stgp._core.train import History, Schedule, train
from stgp._core.views import QueryView, ViewData, storage_device


@dataclass(frozen=True)
class GPLVMPosterior:
    """The fitted model, on the host. `anchors_m` are the rows of the cells that place new ones."""

    gps: list[ViewGP]
    latent_nd: torch.Tensor
    latent_sd_nd: torch.Tensor
    anchors_m: torch.Tensor
    history: History
    form: str


def fit(
    views: Sequence[ViewData],
    counts: Mapping[int, CountLikelihood],
    settings: GPLVMSettings,
    device: torch.device,
    **loop: Any,
) -> GPLVMPosterior:
    """Fit views that are on the host. `counts` holds the start of each count view, and `loop` goes to `train`."""
    gps = [ViewGP(view.scores_nc.shape[1], settings).to(device) for view in views]
    n_cells = len(views[0].observed_n)
    rows = _sample_cells(views, settings.max_collapsed_cells)
    seen_n = torch.stack([view.observed_n for view in views]).any(0)
    loc_nd, sd_nd, history = _fit_collapsed(gps, [view.scores_of(rows) for view in views], settings, device, loop)
    latent_nd, latent_sd_nd = torch.zeros(n_cells, settings.n_latent), torch.ones(n_cells, settings.n_latent)
    if large := len(rows) < seen_n.sum():
        prior, query = AnchorPrior(gps, loc_nd, sd_nd, settings), dict(enumerate(map(QueryView, views)))
        for block, mixture in prior.place(query, settings.n_picked_anchors_at_start):
            latent_nd[block], latent_sd_nd[block] = (part.cpu() for part in prior.latent(mixture))
    latent_nd[rows], latent_sd_nd[rows] = loc_nd.cpu(), sd_nd.cpu()
    if in_batches := bool(large or counts):
        for index, likelihood in counts.items():
            gps[index].counts = likelihood.to(device)
        module = MinibatchGPLVM(gps, latent_nd.to(device), latent_sd_nd.to(device), settings)
        latent_nd, latent_sd_nd, history = _fit_batches(module, views, loop)
    # With no view at all, the posterior is the prior.
    latent_nd[~seen_n], latent_sd_nd[~seen_n] = 0.0, 1.0
    anchors_m = _sample_cells(views, settings.max_anchors)
    for gp, view in zip(gps, views, strict=True):
        _measure_residual(gp.cpu(), view.scores_of(anchors_m), latent_nd[anchors_m], latent_sd_nd[anchors_m])
    return GPLVMPosterior(gps, latent_nd, latent_sd_nd, anchors_m, history, "minibatch" if in_batches else "collapsed")


def latent_bytes(n_cells: int, settings: GPLVMSettings) -> int:
    """About the memory of a fit that grows with `n_latent`."""
    # A cell has a mean and an sd, Adam's two moments of each, and the copies that training can go back to.
    n_bytes = 16 * 4 * n_cells * settings.n_latent
    if n_cells > settings.max_collapsed_cells:
        n_bytes += anchor_prior_bytes(settings.max_collapsed_cells, settings.n_latent)
    return n_bytes


def _sample_cells(views: Sequence[ViewData], limit: int) -> torch.Tensor:
    """At most `limit` random cells that have a view. Each view has a reserved share, so a rare one is not left out."""
    observed_vn = torch.stack([view.observed_n for view in views]) > 0
    order_n = torch.randperm(observed_vn.shape[1])
    order_n = order_n[observed_vn.any(0)[order_n]]
    observed_vn = observed_vn[:, order_n]
    reserved_n = (observed_vn & (observed_vn.cumsum(1) <= limit // (2 * len(views)))).any(0)
    return torch.cat([order_n[reserved_n], order_n[~reserved_n]])[:limit].sort().values


def _n_terms(views: Sequence[ViewData]) -> float:
    widths = [view.scores_nc.shape[1] if view.counts is None else view.counts.n_features for view in views]
    return sum(float(view.observed_n.sum()) * width for view, width in zip(views, widths, strict=True))


class _FullBatchStepper(AdamStepper):
    def shrink(self) -> bool:
        return False


def _fit_collapsed(
    gps: Sequence[ViewGP],
    views: Sequence[ViewData],
    settings: GPLVMSettings,
    device: torch.device,
    loop: Mapping[str, Any],
) -> tuple[torch.Tensor, torch.Tensor, History]:
    module = CollapsedGPLVM(gps, find_start(views, settings).to(device), settings)
    resident = [view.to(device) for view in views]
    stepper = _FullBatchStepper(
        module,
        lambda _: [(resident,)],
        batch_size=len(module.loc_nd),
        n_terms=_n_terms(views),
        learning_rate=settings.collapsed_learning_rate,
    )
    schedule = Schedule(settings.collapsed_window, settings.tolerance, settings.collapsed_epoch_limit)
    history = train(stepper, schedule, label="fit_gplvm", **loop)
    module.update_weights(resident)
    return module.loc_nd.detach(), module.log_sd_nd.detach().exp(), history


def _fit_batches(
    module: MinibatchGPLVM, views: Sequence[ViewData], loop: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor, History]:
    settings, storage = module.settings, storage_device(views, module.cells_n2d.device)
    widest = max(0 if view.counts is None else view.counts.n_features for view in views)
    batch_size = settings.count_batch_size if widest else settings.gaussian_batch_size
    stepper = MinibatchStepper(module, [view.to(storage) for view in views], batch_size, _n_terms(views))
    # A window spans enough steps for the shared parameters, more when each step sees only some features,
    # and at least three passes over the cells.
    n_steps = settings.steps_per_window * min(max(1, widest // settings.features_per_step), 3)
    window = min(max(3, n_steps * batch_size // len(module.cells_n2d)), settings.collapsed_window)
    tolerance = settings.tolerance * (1 if widest else settings.gaussian_tolerance_factor)
    schedule = Schedule(window, tolerance, epoch_limit=settings.window_limit * window)
    history = train(stepper, schedule, label="fit_gplvm, mini-batches", **loop)
    module.update_weights()
    return module.cells_n2d[:, 0].cpu().clone(), module.cells_n2d[:, 1].exp().cpu(), history


@torch.no_grad()
def _measure_residual(gp: ViewGP, view: ViewData, loc_nd: torch.Tensor, sd_nd: torch.Tensor) -> None:
    residual_nc = (view.scores_nc - gp.mean(loc_nd + sd_nd * torch.randn_like(sd_nd))) * view.observed_n[:, None]
    gp.residual_cc.copy_(residual_nc.T @ residual_nc / view.observed_n.sum())
