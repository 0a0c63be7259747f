"""The count likelihood of a low-rank η, with the value and every gradient found in one pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stgp._core.likelihoods.genewise import GeneLikelihood
from stgp._core.likelihoods.histogram import Histogram
from stgp._core.observations import Observations
from stgp._core.runtime import ranges

_FAMILIES = ("poisson", "nb", "zinb")


class Gradients(NamedTuple):
    value: torch.Tensor
    left_bk: torch.Tensor
    right_pk: torch.Tensor
    log_r_p: torch.Tensor
    gate_logit_p: torch.Tensor


# (family, left, right, r, odds of a dropout) for one block of counts.
Kernel = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], Gradients]


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, family: str, *inputs: torch.Tensor) -> torch.Tensor:
        left_bk, right_pk, log_r_p, gate_logit_p = (part.detach() for part in inputs)
        value, *ctx.gradients = kernel(family, left_bk, right_pk, log_r_p.exp(), gate_logit_p.clamp(-30, 30).exp())
        return value

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(outer.float() * gradient for gradient in ctx.gradients)


def fused_log_likelihood(
    kernel: Kernel,
    histogram: Histogram,
    likelihood: GeneLikelihood,
    scores_bj: torch.Tensor,
    loadings_pj: torch.Tensor,
    offset_b: torch.Tensor,
    design_bc: torch.Tensor,
) -> torch.Tensor:
    """The sum of `likelihood(offset + baseline + scores @ loadings.T).log_prob` over a block's observed entries."""
    log_r_p = likelihood.log_r()
    shift_p = likelihood.intercept_p if likelihood.family == "poisson" else likelihood.intercept_p - log_r_p
    left_bk = torch.column_stack([scores_bj, design_bc, offset_b, torch.ones_like(offset_b)])
    right_pk = torch.column_stack([loadings_pj, likelihood.effects_pc, torch.ones_like(shift_p), shift_p])
    varying = _Precomputed.apply(kernel, likelihood.family, left_bk, right_pk, log_r_p, likelihood.gate_logit_p)
    return varying + histogram.log_likelihood(likelihood)


def cpu_kernel(data: Observations, spots_b: torch.Tensor, n_threads: int) -> Kernel:
    from stgp._core.cpu.jit import in_threads
    from stgp._core.cpu.likelihood import value_and_gradient

    matrix = [part.numpy() for part in (data.indptr, data.indices, data.values, data.patterns_up, data.pattern_n)]
    spots = spots_b.contiguous().numpy()

    def kernel(family: str, left_bk: torch.Tensor, *per_gene: torch.Tensor) -> Gradients:
        d_left_bk = torch.empty_like(left_bk)
        code, left, d_left = _FAMILIES.index(family), left_bk.numpy(), d_left_bk.numpy()
        genes = [part.numpy() for part in per_gene]
        parts = in_threads(
            lambda rows: value_and_gradient(code, *matrix, spots[rows], left[rows], *genes, d_left[rows]),
            ranges(len(spots), n_threads),
            n_threads,
        )
        d_right_pk, totals_3p = (torch.from_numpy(sum(each)) for each in zip(*parts, strict=True))
        return Gradients(totals_3p[0].sum(), d_left_bk, d_right_pk, totals_3p[1].float(), totals_3p[2].float())

    return kernel
