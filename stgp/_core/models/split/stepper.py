"""One epoch of the split form: the kernels, then each block of spots with the genes."""

from collections.abc import Callable
from enum import Flag, auto
from functools import partial
from typing import Any

import torch
from torch import nn

from stgp._core.elbo import negative_elbo
from stgp._core.gp.vecchia import ConditionalPrior, NeighbourPrior
from stgp._core.graphs import GraphedStep
from stgp._core.models.split.blocks import Blocks
from stgp._core.models.split.model import Block, SplitModel
from stgp._core.models.split.settings import SETTINGS
from stgp._core.stepper import nan_unless_finite


class Learned(Flag):
    """What training may change."""

    SPOTS = auto()  # q(w)
    LATENTS = auto()  # each gene's latent and amplitude
    NOISE = auto()  # each gene's dispersion, dropout rate or noise
    LEVELS = auto()  # each gene's intercept and effects
    KERNELS = auto()  # the length scales, nuggets and warp
    SHARED = auto()  # the genes' network and the columns' scales
    GENES = LATENTS | NOISE
    ALL = SPOTS | GENES | LEVELS | KERNELS | SHARED


class SplitStepper:
    """Each spot's q(w) moves once an epoch, and the genes' parameters once a block.

    The `prior` may be None if the spots are held fixed.
    """

    def __init__(
        self,
        model: SplitModel,
        blocks: Blocks,
        prior: NeighbourPrior | None,
        n_terms: float,
        learned: Learned = Learned.ALL,
    ) -> None:
        self.model, self.blocks, self.prior, self.n_terms, self.learned = model, blocks, prior, n_terms, learned
        self.epoch = 0
        self._make_optimizers()

    def _parameter_rates(self) -> list[tuple[Any, float]]:
        genes, likelihood, blocks = self.model.genes, self.model.likelihood, self.blocks.stored
        # The genes take a step for every block, so each is shorter.
        per_block, speedup = len(blocks) ** -0.5, SETTINGS.large_slide_speedup(self.model.n_spots)
        noise = [likelihood.log_r_p, likelihood.gate_logit_p, likelihood.log_noise_p]
        groups: list[tuple[Learned, list[Any], float]] = [
            (Learned.LATENTS, [genes.loc_pj], SETTINGS.mean_rate * per_block),
            (Learned.LATENTS, [genes.log_sd_pj], SETTINGS.log_sd_rate * per_block),
            (Learned.LATENTS, [genes.log_amplitude_p], SETTINGS.amplitude_rate * per_block),
            (Learned.NOISE, noise, SETTINGS.noise_rate * per_block),
            (Learned.LEVELS, [likelihood.intercept_p, likelihood.effects_pc], SETTINGS.level_rate * per_block),
            (Learned.SHARED, [genes.log_scale_j, genes.prior_map_fj], SETTINGS.level_rate * per_block),
            (Learned.SHARED, list(genes.network.parameters()), SETTINGS.gene_network_rate * per_block),
            (Learned.SPOTS, [block.loc_bj for block in blocks], SETTINGS.mean_rate),
            (Learned.SPOTS, [block.log_sd_bj for block in blocks], SETTINGS.log_sd_rate * speedup),
        ]
        for part, parameters, _ in groups:
            for parameter in parameters:
                parameter.requires_grad_(part in self.learned)
        return [(parameters, rate) for part, parameters, rate in groups if part in self.learned]

    def _make_optimizers(self) -> None:
        space, rates = self.model.space, self._parameter_rates()
        kernel_rates = [
            (space.kernel_parameters(), SETTINGS.kernel_rate),
            (space.warp_parameters(), SETTINGS.warp_rate),
        ]
        device, cuda = self.blocks.device, self.blocks.device.type == "cuda"
        self._graphs: dict[int, GraphedStep] = {}
        self.optimizer, self.kernel_optimizer = (
            torch.optim.Adam(
                # A graph reads its rate from the device.
                [
                    {"params": params, "lr": torch.tensor(rate, device=device) if cuda else rate, "base": rate}
                    for params, rate in groups
                ],
                betas=(0.8, beta),
                fused=device.type != "meta",
                capturable=cuda,
            )
            for groups, beta in ((rates, 0.99), (kernel_rates, 0.95))
        )

    def learn_kernels(self) -> None:
        """One step on the KL terms of a few spots, which is all of the ELBO that the kernels enter."""
        assert self.prior is not None
        spots_b = torch.randint(self.model.n_spots, (SETTINGS.kernel_batch_spots,), device=self.blocks.device)
        self.kernel_optimizer.zero_grad()
        self.prior.kl(spots_b, self.blocks.loc_nj, self.blocks.log_sd_nj).mean().backward()
        self.kernel_optimizer.step()

    def run_epoch(self, rate: float) -> torch.Tensor:
        for group in self.optimizer.param_groups + self.kernel_optimizer.param_groups:
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(group["base"] * rate)
            else:
                group["lr"] = group["base"] * rate
        if self.prior is not None:
            if Learned.KERNELS in self.learned and self.epoch % SETTINGS.refresh_epochs == 0:
                for _ in range(max(2, len(self.blocks.spans) // 4)):
                    self.learn_kernels()
                self.prior.refresh()
            gradient_nj = self.prior.precision_times(self.blocks.loc_nj)
        self.epoch += 1
        losses = []
        for span, block in self.blocks:
            if self.prior is None:
                conditional = ConditionalPrior(block.loc_bj, block.log_sd_bj.exp(), block.loc_bj.new_zeros(()))
            else:
                conditional = self.prior.conditional(span, block.loc_bj, gradient_nj[span])
            step: Callable[..., torch.Tensor] = partial(self._step, block)
            if self.blocks.launch_bound:
                step = self._graphs.setdefault(span.start, GraphedStep(step))
            losses.append(step(*conditional) * len(block.loc_bj))
        return nan_unless_finite(torch.stack(losses).sum() / (self.model.n_spots * self.n_terms), self._state())

    def _step(self, block: Block, *conditional: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = negative_elbo(self.model.model, self.model.guide, block, ConditionalPrior(*conditional))
        loss.backward()
        genes = self.model.genes
        means = [(genes.loc_pj, genes.log_sd_pj), (block.loc_bj, block.log_sd_bj)]
        with torch.no_grad():
            before = [loc.clone() for loc, _ in means]
            self.optimizer.step()
            for (loc, log_sd), old in zip(means, before, strict=True):
                torch.lerp(old, loc, log_sd.exp().clamp_(SETTINGS.min_step_sd, 1), out=loc)
        return loss.detach()

    def _state(self) -> list[torch.Tensor | nn.Parameter]:
        return [*self.model.parameters(), *self.model.buffers(), self.blocks.loc_nj, self.blocks.log_sd_nj]

    def snapshot(self) -> list[torch.Tensor]:
        return [value.detach().clone() for value in self._state()]

    @torch.no_grad()
    def restore(self, snapshot: list[torch.Tensor]) -> None:
        for value, saved in zip(self._state(), snapshot, strict=True):
            value.copy_(saved)
        self.epoch = 0
        self._make_optimizers()

    def shrink(self) -> bool:
        return self.blocks.shrink()
