"""Each gene's fold change on the tiles of one slide: a diffuse part, and a few patches where those explain more."""

import torch

from stgp._core.models.own.diffuse import DiffuseModel, FoldChange, levelled
from stgp._core.models.own.focal import FocalModel
from stgp._core.models.own.settings import SETTINGS
from stgp._core.models.own.tiling import Tiling

_GENES_AT_ONCE = 256


def find_fold_changes(tiling: Tiling, counts_tp: torch.Tensor, expected_tp: torch.Tensor) -> FoldChange:
    """They leave each gene's expected total as it is. The evidence is zero for a gene with no pattern of its own."""
    diffuse = DiffuseModel(tiling.correlation(SETTINGS.diffuse_length).to(counts_tp.device))
    focal = FocalModel(tiling, counts_tp.device)
    parts = zip(counts_tp.split(_GENES_AT_ONCE, 1), expected_tp.split(_GENES_AT_ONCE, 1), strict=True)
    found = [_search(diffuse, focal, *part) for part in parts]
    return FoldChange(*(torch.cat(each, -1) for each in zip(*found, strict=True)))


def _search(
    diffuse_model: DiffuseModel, focal_model: FocalModel, counts_tp: torch.Tensor, expected_tp: torch.Tensor
) -> FoldChange:
    """Add a patch for as long as that, with the diffuse part fitted anew, explains the counts better."""
    sd_p, noise_p = diffuse_model.prior_sd(counts_tp, expected_tp)
    counts_tp, expected_tp = counts_tp / noise_p, expected_tp / noise_p
    diffuse, focal = diffuse_model.fit(counts_tp, expected_tp, sd_p), FoldChange.none(counts_tp)
    genes = focal_model.might_have_patch(counts_tp, expected_tp).nonzero()[:, 0]
    for _ in range(SETTINGS.max_patches):
        if len(genes) == 0:
            break
        y_tp, so_far_tp = counts_tp[:, genes], levelled(counts_tp, expected_tp * focal.mean_tp)[:, genes]
        patch = focal_model.fit(y_tp, so_far_tp)
        with_patch_tp = so_far_tp * patch.mean_tp
        rest = diffuse_model.fit(y_tp, with_patch_tp, diffuse_model.prior_sd(y_tp, with_patch_tp)[0])
        gain_p = patch.evidence_p + rest.evidence_p - diffuse.evidence_p[genes]
        better = (patch.evidence_p > SETTINGS.patch_evidence) & (gain_p > 0)
        genes = genes[better]
        focal.mean_tp[:, genes] *= patch.mean_tp[:, better]
        focal.square_tp[:, genes] *= patch.square_tp[:, better]
        focal.evidence_p[genes] += patch.evidence_p[better]
        diffuse.put(genes, rest, better)
    mean_tp, evidence_p = focal.mean_tp * diffuse.mean_tp, focal.evidence_p + diffuse.evidence_p
    level_p = (expected_tp.sum(0) / (expected_tp * mean_tp).sum(0)).where(evidence_p > 0, 1)
    return FoldChange(mean_tp * level_p, focal.square_tp * diffuse.square_tp * level_p.square(), evidence_p)
