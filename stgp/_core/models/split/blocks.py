"""The spots in blocks, each with its counts where the device can use them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from stgp._core.likelihoods.fused import cpu_kernel
from stgp._core.likelihoods.fused_device import COMPILE_ENTRIES, device_kernel
from stgp._core.likelihoods.histogram import Histogram
from stgp._core.models.split.model import Block
from stgp._core.observations import Observations
from stgp._core.runtime import fits_on_device, ranges

_MIN_BLOCK_SPOTS = 16


class Blocks:
    """Runs of `order_n`, a random order of the spots. `loc_nj` and `log_sd_nj` are q(w), in that order.

    `n_threads` turns on the tuned CPU path. On a GPU the counts stay there if they fit, and are
    otherwise sent a block at a time.
    """

    def __init__(
        self,
        data: Observations,
        family: str,
        order_n: torch.Tensor,
        loc_nj: torch.Tensor,
        log_sd_nj: torch.Tensor,
        *,
        n_threads: int | None,
        trainable: bool = True,
    ) -> None:
        self.data, self.family, self.order_n = data, family, order_n
        self.loc_nj, self.log_sd_nj, self.device = loc_nj, log_sd_nj, loc_nj.device
        self.n_threads, self.trainable = n_threads, trainable
        self.streamed = not fits_on_device(8 * len(data.values) + data.patterns_up.numel(), self.device)
        # Blocks are large, since each step has a fixed cost. With at least two, genes step more often than spots.
        entries = 2**22 if self.device.type == "cpu" else 2**25
        self.split(max(2, round(data.n_spots / max(entries / data.n_genes, 2048))))

    def split(self, n_blocks: int) -> None:
        n = self.data.n_spots
        self.spans = ranges(n, n_blocks)
        small = n // n_blocks * self.data.n_genes < COMPILE_ENTRIES // 2
        self.launch_bound = self.device.type == "cuda" and small and not self.streamed
        self.stored: list[Block] = []  # let go of the old ones first
        self.stored = [self._block(span) for span in self.spans]

    def _block(self, span: slice) -> Block:
        spots_b = self.order_n[span]
        own = self.data.rows(spots_b)
        # Views, so that the optimiser writes straight into the arrays of all spots.
        loc_bj, log_sd_bj = (
            part[span].detach().requires_grad_(self.trainable) for part in (self.loc_nj, self.log_sd_nj)
        )
        block = Block(
            self.data, spots_b, own.offset_n.to(self.device), own.design_nc.to(self.device), loc_bj, log_sd_bj
        )
        if self.device.type != "cpu":
            block.data = own if self.streamed else own.to(self.device)
            block.rows_b = torch.arange(len(spots_b), device=self.device)
        if self.family != "gaussian":
            if self.n_threads is not None:
                block.kernel = cpu_kernel(self.data, spots_b, self.n_threads)
            block.histogram = Histogram.of(own, self.device)
        return block

    def __iter__(self) -> Iterator[tuple[slice, Block]]:
        for span, block in zip(self.spans, self.stored, strict=True):
            if self.device.type != "cpu":
                block = replace(block, data=block.data.to(self.device, non_blocking=True))
                if block.histogram is not None:
                    block.kernel = device_kernel(block.data, block.rows_b)
            yield span, block

    def shrink(self) -> bool:
        if self.data.n_spots // (2 * len(self.spans)) < _MIN_BLOCK_SPOTS:
            return False
        self.streamed = self.device.type == "cuda"
        self.split(2 * len(self.spans))
        return True
