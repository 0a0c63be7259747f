"""Gene modules: genes whose fitted log expression rises and falls together."""

from typing import NamedTuple

import numpy as np

from stgp._core.analysis.settings import ModuleSettings

_DEFAULTS = ModuleSettings()


class Modules(NamedTuple):
    """Modules are numbered by falling size. `centre_kj` has rows of length one."""

    module_p: np.ndarray
    centre_kj: np.ndarray


def whitened(state_nj: np.ndarray) -> np.ndarray:
    """Uncorrelated columns of unit variance with the same span, without directions of mere rounding error."""
    centred_nj = state_nj - state_nj.mean(0, dtype=np.float64)
    variance_j, axes_jj = np.linalg.eigh(centred_nj.T @ centred_nj / len(state_nj))
    kept_j = variance_j > 1e-8 * variance_j[-1]
    return centred_nj @ (axes_jj[:, kept_j] / np.sqrt(variance_j[kept_j]))


def find_modules(
    profile_pj: np.ndarray, weight_p: np.ndarray, n_modules: int | None, seed: int, settings: ModuleSettings = _DEFAULTS
) -> Modules:
    """Weighted k-means on the profiles' directions, whose inner products are correlations over spots."""
    direction_pj = _unit_rows(profile_pj)
    if n_modules is None:
        leading = np.argsort(-weight_p, kind="stable")[: settings.n_picking_genes]
        n_modules = _pick_number(direction_pj[leading], weight_p[leading], seed, settings)
    module_p = _cluster(direction_pj, weight_p, n_modules, seed, settings.n_starts)
    module_p = by_falling_size(module_p)
    return Modules(module_p, _unit_rows(_weighted_membership(module_p, weight_p).T @ direction_pj))


def by_falling_size(label_n: np.ndarray) -> np.ndarray:
    """The same groups, numbered from 0 for the largest."""
    _, label_n, count_k = np.unique(label_n, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-count_k, kind="stable"))[label_n]


def _cluster(direction_pj: np.ndarray, weight_p: np.ndarray, n_modules: int, seed: int, n_starts: int) -> np.ndarray:
    from sklearn.cluster import KMeans

    return KMeans(n_modules, n_init=n_starts, random_state=seed).fit_predict(direction_pj, sample_weight=weight_p)


def _pick_number(direction_pj: np.ndarray, weight_p: np.ndarray, seed: int, settings: ModuleSettings) -> int:
    """The smallest number of modules whose silhouette width is near the best."""
    most = min(settings.max_picked_modules, len(np.unique(direction_pj.round(4), axis=0)), len(weight_p) // 2)
    widths = {
        k: silhouette(direction_pj, weight_p, _cluster(direction_pj, weight_p, k, seed, settings.n_picking_starts))
        for k in range(2, most + 1)
    }
    return min((k for k in widths if widths[k] >= max(widths.values()) - settings.silhouette_tolerance), default=1)


def silhouette(direction_pj: np.ndarray, weight_p: np.ndarray, module_p: np.ndarray) -> float:
    """The weighted mean silhouette width under the distance 1 − correlation, in linear time."""
    members_pk, own = _weighted_membership(module_p, weight_p), (np.arange(len(module_p)), module_p)
    distance_pk = members_pk.sum(0) - direction_pj @ (direction_pj.T @ members_pk)
    others_pk = members_pk.sum(0) - members_pk
    distance_pk /= np.maximum(others_pk, 1e-12)
    within_p = distance_pk[own]
    distance_pk[own] = np.inf
    nearest_p = distance_pk.min(1)
    width_p = (nearest_p - within_p) / np.maximum(np.maximum(nearest_p, within_p), 1e-12)
    return float(np.average(width_p * (others_pk[own] > 0), weights=weight_p))


def _weighted_membership(module_p: np.ndarray, weight_p: np.ndarray) -> np.ndarray:
    return (module_p[:, None] == np.arange(module_p.max() + 1)) * weight_p[:, None]


def _unit_rows(rows_pj: np.ndarray) -> np.ndarray:
    return rows_pj / np.maximum(np.linalg.norm(rows_pj, axis=1, keepdims=True), 1e-300)
