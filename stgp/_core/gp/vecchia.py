"""A GP prior over spots, factorised over each spot's nearest earlier neighbours (Vecchia)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import embedding_bag

from stgp._core.gp.kriging import SpatialKernels
from stgp._core.runtime import torch_threads

# In a random order, the first spots span the slide, so that few neighbours capture the long range too.
N_EARLIER_NEIGHBOURS = 16
_THREADED_SPOTS = 30_000


def column_groups(n_columns: int, n_groups: int) -> torch.Tensor:
    """The kernel of each column, in the runs that `tensor_split` makes."""
    return torch.cat([torch.full_like(run, g) for g, run in enumerate(torch.arange(n_columns).tensor_split(n_groups))])


def neighbour_kl(
    loc_bj: torch.Tensor,
    sd_bj: torch.Tensor,
    neighbour_loc_bkj: torch.Tensor,
    neighbour_sd_bkj: torch.Tensor,
    weights_bkj: torch.Tensor,
    variance_bj: torch.Tensor,
) -> torch.Tensor:
    """Each spot's term of KL[q(w) ‖ p(w)], for a q that is independent over spots and columns."""
    error_bj = (loc_bj - (weights_bkj * neighbour_loc_bkj).sum(1)).square()
    spread_bj = sd_bj.square() + (weights_bkj * neighbour_sd_bkj).square().sum(1)
    return 0.5 * (variance_bj.log() - 2 * sd_bj.log() - 1 + (spread_bj + error_bj) / variance_bj)


class ConditionalPrior(NamedTuple):
    """The prior of some spots given the posterior means of all the others.

    KL[q ‖ N(loc, sd²)] has the whole KL's gradient for those spots. Adding `remainder` gives their share of its value.
    """

    loc_bj: torch.Tensor
    sd_bj: torch.Tensor
    remainder: torch.Tensor


class NeighbourPrior:
    """The precision Q = (I − A)ᵀ F⁻¹ (I − A) of each group of columns, as of the last `refresh`.

    `n_threads` turns on the tuned CPU path.
    """

    def __init__(
        self,
        kernels: SpatialKernels,
        position_nd: torch.Tensor,
        library_n: torch.Tensor,
        neighbours_nk: torch.Tensor,
        n_columns: int,
        n_threads: int | None,
    ) -> None:
        self.kernels, self.position_nd, self.library_n, self.n_threads = kernels, position_nd, library_n, n_threads
        self.neighbours_nk = neighbours_nk
        self._torch_threads = n_threads if len(neighbours_nk) > _THREADED_SPOTS else None
        self._index_nk = neighbours_nk.clamp_min(0)  # a missing neighbour's weight is zero
        self.group_j = column_groups(n_columns, len(kernels.log_length_g)).to(position_nd.device)
        # A by columns too, so that Aᵀ x is a gather like A x: faster than a scatter, and repeatable on a GPU.
        n_spots, n_near = neighbours_nk.shape
        parent_e, order_e = self._index_nk.ravel().sort(stable=True)
        self._order_e, self._child_e = order_e.int(), (order_e // n_near).int()
        spots_n = torch.arange(n_spots, dtype=parent_e.dtype, device=parent_e.device)
        self._first_child_n = torch.searchsorted(parent_e, spots_n, out_int32=True)
        self.refresh()

    def _from_children(self, x_nj: torch.Tensor, weights_e: torch.Tensor) -> torch.Tensor:
        return embedding_bag(self._child_e, x_nj, self._first_child_n, mode="sum", per_sample_weights=weights_e)

    @torch.no_grad()
    def refresh(self) -> None:
        with torch_threads(self._torch_threads):
            warped_nw = self.kernels.warp(self.position_nd, self.library_n)
            self.weights_gnk, self.variance_gn = self.kernels.krige(
                warped_nw, warped_nw, self.neighbours_nk, self.n_threads
            )
            self._weights_ge = [weights_nk.ravel().index_select(0, self._order_e) for weights_nk in self.weights_gnk]
            self.diagonal_gn = self.variance_gn.reciprocal()
            for diagonal_n, weights_e in zip(self.diagonal_gn, self._weights_ge, strict=True):
                diagonal_n += self._from_children(diagonal_n[:, None], weights_e.square())[:, 0]

    @torch.no_grad()
    def precision_times(self, x_nj: torch.Tensor) -> torch.Tensor:
        """Q x. There may be an axis of samples between the spots and the columns."""

        def product(g: int, part_nc: torch.Tensor) -> torch.Tensor:
            kriged_nc = embedding_bag(self._index_nk, part_nc, mode="sum", per_sample_weights=self.weights_gnk[g])
            residual_nc = kriged_nc.sub_(part_nc).div_(-self.variance_gn[g, :, None])
            return residual_nc.sub_(self._from_children(residual_nc, self._weights_ge[g]))

        return self._by_group(product, x_nj)

    @torch.no_grad()
    def precision_root_times(self, x_nj: torch.Tensor) -> torch.Tensor:
        """(I − A)ᵀ F^−½ x, whose covariance is Q if x is white noise."""

        def product(g: int, part_nc: torch.Tensor) -> torch.Tensor:
            scaled_nc = part_nc * self.variance_gn[g, :, None].rsqrt()
            return scaled_nc.sub_(self._from_children(scaled_nc, self._weights_ge[g]))

        return self._by_group(product, x_nj)

    def _by_group(self, product: Callable[[int, torch.Tensor], torch.Tensor], x_nj: torch.Tensor) -> torch.Tensor:
        with torch_threads(self._torch_threads):
            parts = enumerate(x_nj.tensor_split(len(self.weights_gnk), dim=-1))
            return torch.cat([product(g, part.contiguous().flatten(1)).view(part.shape) for g, part in parts], dim=-1)

    @torch.no_grad()
    def conditional(self, spots: slice, loc_bj: torch.Tensor, gradient_bj: torch.Tensor) -> ConditionalPrior:
        """`gradient_bj` holds these spots' rows of Q m, the gradient of the KL with respect to the means."""
        diagonal_bj = self.diagonal_gn[:, spots].T[:, self.group_j]
        shift_bj = gradient_bj / diagonal_bj
        centre_bj = loc_bj - shift_bj
        log_ratio = (self.variance_gn[:, spots] * self.diagonal_gn[:, spots]).log().sum(1)[self.group_j].sum()
        return ConditionalPrior(centre_bj, diagonal_bj.rsqrt(), 0.5 * (log_ratio + (gradient_bj * centre_bj).sum()))

    def kl(self, spots_b: torch.Tensor, loc_nj: torch.Tensor, log_sd_nj: torch.Tensor) -> torch.Tensor:
        """Some spots' terms of the KL, with gradients for the kernels too."""
        index_bk = self._index_nk[spots_b]
        both_bk = torch.cat([spots_b[:, None], index_bk], dim=1)
        warped_bkw = self.kernels.warp(self.position_nd[both_bk], self.library_n[both_bk])
        weights_gbk, variance_gb = self.kernels.krige_plain(
            warped_bkw[:, 0], warped_bkw[:, 1:], self.neighbours_nk[spots_b] >= 0
        )
        return neighbour_kl(
            loc_nj[spots_b],
            log_sd_nj[spots_b].exp(),
            loc_nj[index_bk],
            log_sd_nj[index_bk].exp(),
            weights_gbk.index_select(0, self.group_j).permute(1, 2, 0),
            variance_gb.index_select(0, self.group_j).T,
        )
