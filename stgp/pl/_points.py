"""Coloured points in a plane: discs while they can be told apart, and pixels beyond that."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from stgp._data.matrix import evenly
from stgp.pl._colours import Scale

MAX_DISCS = 30_000
_MAX_VECTOR_DISCS = 5_000
_PIXELS = 800


def spacing(xy: np.ndarray) -> float:
    """The typical distance between neighbours: the pitch of a grid, and about as much for scattered cells."""
    sample = xy[evenly(len(xy), MAX_DISCS)]
    distinct, extent = np.unique(sample, axis=0), float(np.ptp(sample, axis=0).max())
    if len(distinct) < 4:
        return extent / 10 or 1.0
    third = np.median(KDTree(distinct).query(distinct[evenly(len(distinct), 2000)], k=[4])[0])
    return float(np.clip(third * np.sqrt(len(sample) / len(xy)), extent / 500, extent / 10))


def draw_points(ax: Axes, xy: np.ndarray, values: np.ndarray, scale: Scale, diameter: float) -> ScalarMappable:
    """The diameter is in the data's unit, so that spots keep their size on the tissue at any figure size."""
    if len(xy) > MAX_DISCS:
        return _draw_pixels(ax, xy, values, scale, diameter)
    # Missing values lie underneath, and the rest in no order, so that no group hides another.
    order = np.random.default_rng(0).permutation(len(xy))
    order = order[np.argsort(np.isfinite(values[order]), kind="stable")]
    discs = EllipseCollection(
        diameter,
        diameter,
        0,
        units="xy",
        offsets=xy[order],
        offset_transform=ax.transData,
        array=np.ma.masked_invalid(values[order]),
        cmap=scale.cmap,
        norm=scale.norm,
        linewidths=0,
        rasterized=len(xy) > _MAX_VECTOR_DISCS,
    )
    ax.add_collection(discs, autolim=False)
    return discs


def _draw_pixels(ax: Axes, xy: np.ndarray, values: np.ndarray, scale: Scale, diameter: float) -> ScalarMappable:
    """A pixel shows the mean of its points, or the category of one of them taken at random."""
    corner = xy.min(0) - diameter
    side = (np.ptp(xy, axis=0).max() + 2 * diameter) / _PIXELS
    n_columns, n_rows = ((xy.max(0) + diameter - corner) // side).astype(int) + 1
    column, row = ((xy - corner) / side).astype(np.intp).T
    pixel, known, size = row * n_columns + column, np.isfinite(values), n_rows * n_columns
    image = np.full(size, np.nan)
    if scale.categories is None:
        count = np.bincount(pixel[known], minlength=size)
        np.divide(np.bincount(pixel[known], values[known], size), count, out=image, where=count > 0)
    else:
        order = np.random.default_rng(0).permutation(np.flatnonzero(known))
        image[pixel[order]] = values[order]
    empty = (np.bincount(pixel, minlength=size) == 0).reshape(n_rows, n_columns)
    distance, nearest = distance_transform_edt(empty, return_indices=True)
    covered = distance <= max(0.75 * diameter / side, 0.5)
    image = image.reshape(empty.shape)[tuple(nearest)]
    extent = (corner[0], corner[0] + n_columns * side, corner[1], corner[1] + n_rows * side)
    placed: dict[str, Any] = {"extent": extent, "origin": "lower", "interpolation_stage": "rgba", "zorder": 1}
    if (missing := covered & np.isnan(image)).any():
        ax.imshow(np.where(missing[..., None], scale.cmap.get_bad(), 0.0), **placed)
    clear = scale.cmap.with_extremes(bad="none")
    return ax.imshow(np.ma.masked_where(~covered | missing, image), cmap=clear, norm=scale.norm, **placed)
