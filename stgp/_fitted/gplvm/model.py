"""A fitted GPLVM: all that the tools ask of it, with arrays as answers."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from stgp._core.models.gplvm.fit import fit, latent_bytes
from stgp._core.models.gplvm.placement import AnchorPrior, anchor_prior_bytes
from stgp._core.models.gplvm.predict import predict
from stgp._core.models.gplvm.settings import GPLVMSettings
from stgp._core.models.gplvm.view import ViewGP
from stgp._core.runtime import isolated
from stgp._core.views import QueryView, ViewData
from stgp._data.gplvm.encode import ViewEncoder
from stgp._data.gplvm.record import encoder_from_uns, encoder_to_uns
from stgp._data.memory import check_memory
from stgp._data.store import load_fit
from stgp._fitted.gplvm.schema import gp_schema, read_gp
from stgp._fitted.gplvm.start import start_count_likelihood
from stgp._fitted.schema import write_arrays


class CellPositions(NamedTuple):
    """The posterior of z, cells by latent dimensions."""

    mean: np.ndarray
    sd: np.ndarray


class ViewEstimate(NamedTuple):
    """Cells by the view's features. `sd` is that of a new measurement."""

    expected: np.ndarray
    sd: np.ndarray
    positions: CellPositions


@dataclass(frozen=True)
class FittedGPLVM:
    """It lives on the CPU. Its methods take a `query` of views by name, and leave the user's torch state alone."""

    params: Mapping[str, Any]
    history: Mapping[str, Any]
    settings: GPLVMSettings
    encoders: Mapping[str, ViewEncoder]
    gps: Sequence[ViewGP]
    anchors: CellPositions

    @classmethod
    def train(
        cls,
        encoders: Sequence[ViewEncoder],
        views: Sequence[ViewData],
        params: Mapping[str, Any],
        device: torch.device,
        *,
        progress: bool,
    ) -> tuple[Self, CellPositions]:
        """The fit that `params` ask for, and the positions of its cells."""
        settings, n_cells = GPLVMSettings(params["kernel"], params["n_latent"]), len(views[0].observed_n)
        what = f"A fit of {n_cells:,} cells with n_latent={settings.n_latent}"
        check_memory((latent_bytes(n_cells, settings),), "Lower n_latent, or fit fewer cells.", itemsize=1, what=what)
        with isolated(params["rng"], device):
            counts = {
                index: start_count_likelihood(encoders[index], view)
                for index, view in enumerate(views)
                if view.counts is not None
            }
            posterior = fit(views, counts, settings, device, max_epochs=params["max_epochs"], progress=progress)
        cells = CellPositions(posterior.latent_nd.numpy(), posterior.latent_sd_nd.numpy())
        anchors = CellPositions(*(part[posterior.anchors_m.numpy()] for part in cells))
        history = {"loss": np.array(posterior.history.loss), "converged": posterior.history.converged}
        by_name = {encoder.name: encoder for encoder in encoders}
        return cls({**params, "form": posterior.form}, history, settings, by_name, posterior.gps, anchors), cells

    @classmethod
    def load(cls, data: Any, key: str) -> Self:
        stored = load_fit(data, key, "gplvm")
        params, views = stored["params"], stored["views"]
        encoders = {
            name: encoder_from_uns(name, str(params["likelihood"][name]), views[name])
            for name in map(str, params["views"])
        }
        _, n_components, n_draws, n_latent = views[next(iter(encoders))]["gp"]["frequency_draws"].shape
        settings = GPLVMSettings(str(params["kernel"]), n_latent, n_components, n_draws)
        with isolated():
            gps = [read_gp(encoder, settings, views[name]["gp"]) for name, encoder in encoders.items()]
        anchors = CellPositions(stored["anchors"]["mean"], stored["anchors"]["sd"])
        return cls(params, stored["history"], settings, encoders, gps, anchors)

    def to_uns(self) -> dict[str, Any]:
        views = {
            name: {**encoder_to_uns(encoder), "gp": write_arrays(gp_schema(gp))}
            for (name, encoder), gp in zip(self.encoders.items(), self.gps, strict=True)
        }
        anchors = {"mean": self.anchors.mean, "sd": self.anchors.sd}
        return {"params": self.params, "history": self.history, "views": views, "anchors": anchors}

    def place(self, query: Mapping[str, QueryView], device: torch.device) -> CellPositions:
        positions = self._empty_positions(query)
        with isolated(device=device):
            prior = self._anchor_prior(device)
            for rows_b, mixture in prior.place(self._by_index(query), self.settings.n_picked_anchors):
                rows = rows_b.numpy()
                positions.mean[rows], positions.sd[rows] = (part.cpu().numpy() for part in prior.latent(mixture))
        return positions

    def predict(self, query: Mapping[str, QueryView], view: str, device: torch.device) -> ViewEstimate:
        """A cell too far from all fitted ones may get values that are not finite."""
        encoder, positions = self.encoders[view], self._empty_positions(query)
        shape = (len(positions.mean), len(encoder.features))
        expected_np, sd_np = np.empty(shape, dtype=np.float32), np.empty(shape, dtype=np.float32)
        depth_n = np.full(shape[0], np.nan)
        if view in query and (own := query[view].data).counts is not None:
            depth_n = np.where(own.observed_n.numpy() > 0, own.counts.depth_n.numpy(), np.nan)
        total = encoder.transform.median_total if encoder.transform.name == "log_normalize" else None
        with isolated(device=device):
            target, axes_pc = list(self.encoders).index(view), torch.tensor(encoder.reduction.axes_pc)
            for block in predict(self._anchor_prior(device), self._by_index(query), target, axes_pc, total):
                rows = block.rows_b.numpy()
                moments = block.mean_bp.cpu().numpy(), block.variance_bp.cpu().numpy()
                expected_np[rows], sd_np[rows] = encoder.decode(*moments, depth_n[rows])
                positions.mean[rows] = block.latent_bd.cpu().numpy()
                positions.sd[rows] = block.latent_sd_bd.cpu().numpy()
        return ViewEstimate(expected_np, sd_np, positions)

    def _by_index(self, query: Mapping[str, QueryView]) -> dict[int, QueryView]:
        return {index: query[name] for index, name in enumerate(self.encoders) if name in query}

    def _empty_positions(self, query: Mapping[str, QueryView]) -> CellPositions:
        shape = (len(next(iter(query.values())).data.observed_n), self.settings.n_latent)
        return CellPositions(np.empty(shape, dtype=np.float32), np.empty(shape, dtype=np.float32))

    def _anchor_prior(self, device: torch.device) -> AnchorPrior:
        what = f"Placing cells in a fit with n_latent={self.settings.n_latent}"
        n_bytes = anchor_prior_bytes(*self.anchors.mean.shape)
        check_memory((n_bytes,), "Fit again with a lower n_latent.", itemsize=1, what=what)
        mean_md, sd_md = (torch.tensor(part, device=device) for part in self.anchors)
        return AnchorPrior([deepcopy(gp).to(device) for gp in self.gps], mean_md, sd_md, self.settings)
