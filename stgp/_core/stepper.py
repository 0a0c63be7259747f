"""Adam on a module's Pyro model and guide: the stepper that most models need."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from stgp._core.elbo import negative_elbo

_MIN_BATCH = 16


def shuffled_batches(n: int, size: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Split a random order of `range(n)` into near-equal batches, so that no last batch is tiny."""
    return torch.randperm(n, device=device).tensor_split(-(-n // size))


def nan_unless_finite(loss: torch.Tensor, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """An epoch's last step comes after its last loss, so only the parameters can show that it failed."""
    return torch.where(torch.stack([p.detach().sum() for p in parameters]).isfinite().all(), loss, torch.nan)


class AdamStepper:
    """Minimise `negative_elbo(module.model, module.guide, *batch) / n_terms`.

    `batches(batch_size)` yields one epoch's argument tuples. `groups` are Adam's parameter groups,
    for when some parameters need a rate of their own.
    """

    def __init__(
        self,
        module: Any,
        batches: Callable[[int], Iterable[tuple[Any, ...]]],
        *,
        batch_size: int,
        n_terms: float,
        learning_rate: float,
        groups: list[dict[str, Any]] | None = None,
        max_norm: float | None = None,
        betas: tuple[float, float] = (0.9, 0.99),
    ) -> None:
        self.module, self.batches, self.batch_size = module, batches, batch_size
        self.n_terms, self.max_norm = n_terms, max_norm
        self.optimizer = torch.optim.Adam(groups or module.parameters(), lr=learning_rate, betas=betas, foreach=True)
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]

    def run_epoch(self, rate: float) -> torch.Tensor:
        for group, base in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = base * rate
        loss = torch.stack([self.step(*batch) for batch in self.batches(self.batch_size)]).mean()
        return nan_unless_finite(loss, self.module.parameters())

    def step(self, *batch: Any) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = negative_elbo(self.module.model, self.module.guide, *batch) / self.n_terms
        loss.backward()
        if self.max_norm is not None:
            nn.utils.clip_grad_norm_(self.module.parameters(), self.max_norm)
        self.optimizer.step()
        return loss.detach()

    def snapshot(self) -> dict[str, torch.Tensor]:
        return {name: value.clone() for name, value in self.module.state_dict().items()}

    def restore(self, snapshot: dict[str, torch.Tensor]) -> None:
        self.module.load_state_dict(snapshot)
        self.optimizer.state.clear()

    def shrink(self) -> bool:
        self.batch_size //= 2
        return self.batch_size >= _MIN_BATCH
