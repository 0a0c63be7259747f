"""The posterior of η and of observations, for some genes and a block of places at a time."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from stgp._core.likelihoods.distributions import MAX_LOG_MEAN
from stgp._core.likelihoods.own_count import expected_given_count
from stgp._core.models.posterior import Moments, Posterior
from stgp._data.mogp.record import OutputTable
from stgp._data.mogp.targets import Targets

SCORING_DRAWS = 64
_BLOCK_ENTRIES = 2**20
_BLOCK_PLACES = 8192


class Predictive:
    """η is the log mean of counts, or the mean of Gaussian values in the user's unit."""

    def __init__(self, posterior: Posterior, table: OutputTable, outputs: np.ndarray) -> None:
        self.posterior, self.likelihood = posterior, posterior.likelihood
        self.counts = self.likelihood.family != "gaussian"
        self.genes = torch.tensor(outputs)
        self.centre_p, self.scale_p, self.level_variance_p = (
            torch.tensor(part[outputs], dtype=torch.float32)
            for part in (table.centre, table.scale, table.level_variance)
        )
        self.kept_p = 1 - self.likelihood.gate(self.genes).detach()
        self.noise_sd_p = self.likelihood.noise_sd(self.genes).detach() * self.scale_p

    def blocks(self, n_places: int, n_draws: int = 1) -> Iterator[slice]:
        step = max(1, min(_BLOCK_PLACES, _BLOCK_ENTRIES * min(n_draws, 4) // (len(self.genes) * n_draws)))
        return (slice(first, min(first + step, n_places)) for first in range(0, n_places, step))

    def _fixed_effects(self, targets: Targets) -> torch.Tensor:
        return self.likelihood.baseline(targets.design_nc, self.genes).detach() + targets.offset_n[:, None]

    def moments(self, targets: Targets) -> Moments:
        f, fixed_np = self.posterior.moments(targets.places, self.genes), self._fixed_effects(targets)
        variance_np = f.variance + self.level_variance_p
        if self.counts:
            return Moments(f.mean + fixed_np, variance_np, f.log_mean_exp + fixed_np)
        mean_np = self.centre_p + self.scale_p * (f.mean + fixed_np)
        return Moments(mean_np, variance_np * self.scale_p.square(), mean_np)

    def mean_sd(self, targets: Targets) -> torch.Tensor:
        """The sd of η, averaged over genes."""
        variance_np = self.posterior.moments(targets.places, self.genes).variance + self.level_variance_p
        return variance_np.sqrt_() @ self.scale_p / len(self.genes)

    def expected(self, eta_np: torch.Tensor) -> torch.Tensor:
        """The expected observation, dropouts included."""
        return eta_np.clamp_max(MAX_LOG_MEAN).exp() * self.kept_p if self.counts else eta_np

    def denoised(self, targets: Targets, y_np: torch.Tensor, observed_np: torch.Tensor) -> torch.Tensor:
        """The expected observation, given also each entry's own count."""
        eta = self.moments(targets)
        expected_np = self.expected(eta.log_mean_exp)
        if not self.counts:
            return expected_np
        given = expected_np / self.kept_p, eta.variance.sqrt(), y_np
        return expected_given_count(self.likelihood, self.genes, *given).where(observed_np, expected_np)

    def draw_eta(self, targets: Targets, n_samples: int) -> torch.Tensor:
        """On the model's scale: Gaussian values are standardised."""
        level_s1p = self.level_variance_p.sqrt() * torch.randn(n_samples, 1, len(self.genes))
        return self.posterior.draw(targets.places, self.genes, n_samples) + self._fixed_effects(targets) + level_s1p

    def observe(self, eta_snp: torch.Tensor) -> torch.Tensor:
        drawn_snp = self.likelihood(eta_snp, self.genes).sample()
        return drawn_snp if self.counts else self.centre_p + self.scale_p * drawn_snp

    def score(self, targets: Targets, y_np: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each entry's log predictive density, and its randomised probability integral transform."""
        if not self.counts:
            eta = self.moments(targets)
            normal = torch.distributions.Normal(eta.mean, (eta.variance + self.noise_sd_p.square()).sqrt())
            return normal.log_prob(y_np), normal.cdf(y_np)
        eta_snp = self.draw_eta(targets, SCORING_DRAWS)
        log_density_np = self.likelihood(eta_snp, self.genes).log_prob(y_np).logsumexp(0) - math.log(SCORING_DRAWS)
        # The count's rank among the draws, with ties broken at random, is exactly uniform if the model is right.
        drawn_snp = self.observe(eta_snp)
        rank_np = (drawn_snp < y_np).sum(0) + torch.rand_like(y_np) * (1 + (drawn_snp == y_np).sum(0))
        return log_density_np, rank_np / (SCORING_DRAWS + 1)
