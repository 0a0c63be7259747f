"""The part of a gene's noise that neighbouring places share.

In tissue that was not measured, a gene can be a little higher or lower over a whole region, by less than the fit
could have detected. That adds next to nothing to one count's variance, but much to that of a sum.
"""

import math

import torch

from stgp._core.places import Places

# These give sums over held-out patches their coverage on every platform of the benchmarks.
_EQUIVALENT_SPOTS = 250  # the shared part is as large as the noise in the mean of this many spots
_MAX_SD = 0.15  # of log expression, for genes so rare that little could have been detected
_LENGTH_IN_SPACINGS = 5.0
_N_FREQUENCIES = 32


def regional_sd(mean_p: torch.Tensor, overdispersion_p: torch.Tensor) -> torch.Tensor:
    return ((1 / mean_p.clamp_min(1e-9) + overdispersion_p) / _EQUIVALENT_SPOTS).sqrt().clamp_max(_MAX_SD)


def draw_regional_noise(places: Places, spacing: float, sd_p: torch.Tensor, n_samples: int) -> torch.Tensor:
    """To add to log means, whose exponentials it leaves unbiased: a smooth field from random Fourier features."""
    n_axes, n_slides = places.position_nd.shape[1], int(places.library_n.max()) + 1
    frequency_sdf = torch.randn(n_samples, n_axes, _N_FREQUENCIES) / (_LENGTH_IN_SPACINGS * spacing)
    phase_snf = (2 * math.pi * torch.rand(n_samples, n_slides, _N_FREQUENCIES))[:, places.library_n]
    weight_sfp = torch.randn(n_samples, _N_FREQUENCIES, len(sd_p)) * (sd_p * (2 / _N_FREQUENCIES) ** 0.5)
    return (phase_snf.add_(places.position_nd @ frequency_sdf).cos_() @ weight_sfp).sub_(sd_p.square() / 2)
