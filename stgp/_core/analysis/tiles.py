"""Nested tiles of a slide, each holding about the same information."""

import numpy as np

from stgp._core.analysis.settings import SpatialTestSettings

_DEFAULTS = SpatialTestSettings()


def tile(
    position_nd: np.ndarray, information_n: np.ndarray, settings: SpatialTestSettings = _DEFAULTS
) -> tuple[np.ndarray, int]:
    """Each spot's finest tile, and the number of halvings. Tiles 2k and 2k + 1 are the halves of a coarser one."""
    n_halvings = int(
        np.clip(np.log2(max(len(information_n), 1) / settings.min_spots_per_tile), 1, settings.max_halvings)
    )
    tile_n = np.zeros(len(information_n), dtype=np.int64)
    for halving in range(n_halvings):
        n_tiles = 2**halving
        along_n = _along_longest_axis(position_nd, tile_n, n_tiles)
        # The fraction stays within ±0.5, so this sorts by tile and then along its axis.
        order_n = np.argsort(tile_n + along_n / (2.1 * np.abs(along_n).max() + 1e-300), kind="stable")
        information_b = np.bincount(tile_n, information_n, n_tiles)
        middle_b = information_b.cumsum() - information_b / 2
        before_n = information_n[order_n].cumsum() - information_n[order_n] / 2
        tile_n[order_n] = 2 * tile_n[order_n] + (before_n > middle_b[tile_n[order_n]] * (1 + 1e-12))
    return tile_n, n_halvings


def _along_longest_axis(position_nd: np.ndarray, tile_n: np.ndarray, n_tiles: int) -> np.ndarray:
    """Each spot's coordinate on its tile's first principal axis."""
    count_b = np.maximum(np.bincount(tile_n, minlength=n_tiles), 1)
    axes = [x - (np.bincount(tile_n, x, n_tiles) / count_b)[tile_n] for x in position_nd.T.astype(np.float64)]
    scatter_bdd = np.zeros((n_tiles, len(axes), len(axes)))
    for row, column in zip(*np.tril_indices(len(axes)), strict=True):
        scatter_bdd[:, row, column] = np.bincount(tile_n, axes[row] * axes[column], n_tiles)
    longest_db = np.linalg.eigh(scatter_bdd).eigenvectors[..., -1].T
    return np.sum([x * direction_b[tile_n] for x, direction_b in zip(axes, longest_db, strict=True)], axis=0)
