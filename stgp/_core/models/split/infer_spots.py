"""Infer spots given genes: the states of new spots under a split model whose genes and kernels stay as they are."""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch

from stgp._core.gp.field import SpatialField
from stgp._core.likelihoods.genewise import GeneLikelihood
from stgp._core.models.split.blocks import Blocks
from stgp._core.models.split.fit import schedule_for
from stgp._core.models.split.model import SplitModel
from stgp._core.models.split.settings import SETTINGS
from stgp._core.models.split.stepper import Learned, SplitStepper
from stgp._core.models.start import start_given_loadings, start_levels
from stgp._core.observations import Observations
from stgp._core.places import Places
from stgp._core.runtime import threads_for_kernels
from stgp._core.train import History, train


class InferredSpots(NamedTuple):
    """q(w) in the order of the data, and the likelihood with the genes' levels as they ended."""

    loc_nj: torch.Tensor
    sd_nj: torch.Tensor
    likelihood: GeneLikelihood
    history: History


def infer_spots(
    fitted: SplitModel, data: Observations, *, learn_levels: bool, device: torch.device, progress: bool = False
) -> InferredSpots:
    """`data` has the model's genes, effects and slides, and may leave genes unobserved. `fitted` is not changed.

    With `learn_levels`, each gene's intercept and effects are fitted to the new spots too.
    """
    model, family = deepcopy(fitted).eval(), fitted.likelihood.family
    model.n_spots = data.n_spots
    loadings_pj = model.genes.loading_moments()[0]
    loc_nj, sd_nj = start_given_loadings(data, model.likelihood, loadings_pj)
    if learn_levels:
        start_levels(data, model.likelihood, loadings_pj)
    field = SpatialField.over(model.to(device).space, Places(data.position_nd, data.library_n), loc_nj.shape[1])
    order_n = field.order_n.cpu()
    learned = Learned.SPOTS | Learned.LEVELS if learn_levels else Learned.SPOTS
    schedule, n_terms = schedule_for(data, family)
    schedule = replace(schedule, anneal_share=SETTINGS.spot_anneal_share)
    with threads_for_kernels(device) as n_threads:
        states = loc_nj[order_n].to(device), sd_nj[order_n].log().to(device)
        blocks = Blocks(data, family, order_n, *states, n_threads=n_threads)
        stepper = SplitStepper(model, blocks, field.prior, n_terms, learned)
        history = train(stepper, schedule, progress=progress, label="Inferring spots")
    loc_nj[order_n], sd_nj[order_n] = blocks.loc_nj.cpu(), blocks.log_sd_nj.exp().cpu()
    return InferredSpots(loc_nj, sd_nj, model.likelihood.cpu().requires_grad_(False), history)
