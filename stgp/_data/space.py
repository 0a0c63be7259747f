"""Coordinates and slides: checked, and put in a frame that is free of unit and origin."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from stgp._data.covariates import as_categories, as_numbers
from stgp._data.lookup import get_entry, positions

# Slides of one platform stay below this, even where one has three times the cells to an area.
_MAX_SPACING_RATIO = 1.8


def as_coordinates(values: Any, where: str) -> np.ndarray:
    """Finite float64 rows, from numbers of any type or numbers as text."""
    values = values.toarray() if hasattr(values, "toarray") else values
    try:
        if isinstance(values, pd.DataFrame):
            values = as_numbers(values)
        coordinates = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} must hold numbers, one row a place: {error}.") from None
    coordinates = coordinates[:, None] if coordinates.ndim == 1 else coordinates
    if coordinates.ndim != 2 or coordinates.shape[1] == 0:
        raise ValueError(f"{where} must have a row for each place and a column for each axis, not {coordinates.shape}.")
    if (bad := ~np.isfinite(coordinates).all(1)).any():
        raise ValueError(
            f"{where} has NaN or infinite coordinates in {bad.sum()} of {bad.size} rows (first in row {bad.argmax()}). "
            "Give those spots a position, or drop them."
        )
    return coordinates


def get_coordinates(adata: AnnData, spatial_key: str, name: str = "adata") -> np.ndarray:
    entry = get_entry(adata.obsm, spatial_key, f"{name}.obsm, which needs coordinates for its {adata.n_obs} rows")
    return as_coordinates(entry, f"{name}.obsm[{spatial_key!r}]")


def get_libraries(
    adata: AnnData, library_key: str | None, known: np.ndarray | None = None, name: str = "adata"
) -> tuple[np.ndarray, np.ndarray]:
    """Each spot's slide as an index, and the slides' names: `known`, or those that occur."""
    if library_key is None:
        return np.zeros(adata.n_obs, dtype=np.int64), np.array([""], dtype=object)
    column = get_entry(adata.obs, library_key, f"{name}.obs")
    if column.isna().any():
        raise ValueError(
            f"{name}.obs[{library_key!r}] names no slide in {column.isna().sum()} rows. Fill them in, or drop them."
        )
    codes, names = as_categories(column, f"{name}.obs[{library_key!r}]")
    if known is None:
        return codes, names
    return positions(list(names), pd.Index(known), "slide", "the fit")[codes], np.asarray(known, dtype=object)


def warn_if_several_slides(adata: AnnData, coordinates: np.ndarray) -> None:
    """Without a `library_key`, slides that lie on top of each other would be taken for one tissue."""
    images = adata.uns.get("spatial")
    n_slides = sum(hasattr(entry, "keys") for entry in images.values()) if hasattr(images, "values") else 0
    if n_slides > 1:
        sign = f"adata.uns['spatial'] lists {n_slides} slides"
    elif (stacked := _stacked_share(coordinates)) > 0.3:
        sign = f"{stacked:.0%} of the spots lie on top of another"
    else:
        return
    warnings.warn(
        f"{sign}, and all are treated as one tissue. If there are several slides, pass library_key=.",
        UserWarning,
        stacklevel=4,
    )


def warn_if_units_differ(coordinates: np.ndarray, library_n: np.ndarray, libraries: np.ndarray) -> None:
    """The slides of a fit share their length scales, so one in another unit is smoothed too much or too little."""
    spacings = {name: _spacing(coordinates[library_n == k]) for k, name in enumerate(libraries)}
    ordered = sorted((spacing, name) for name, spacing in spacings.items() if spacing > 0)
    if not ordered or ordered[-1][0] < _MAX_SPACING_RATIO * ordered[0][0]:
        return
    listed = [f"{name!r}: {spacing:.3g}" for spacing, name in ordered]
    warnings.warn(
        f"The spacing of the spots differs {ordered[-1][0] / ordered[0][0]:.3g}-fold between slides "
        f"({', '.join(listed)}), and they share one set of length scales. If their coordinates are in different "
        "units, such as pixels and µm, convert them to one unit. If they only differ in density, nothing is wrong.",
        UserWarning,
        stacklevel=4,
    )


def _spacing(coordinates: np.ndarray) -> float:
    """The median distance to the fourth nearest spot. Zero if there are too few to tell."""
    from scipy.spatial import KDTree

    if len(coordinates) < 20 or coordinates.shape[1] > 3:
        return 0.0
    sample = coordinates[:: max(1, len(coordinates) // 1000)]
    return float(np.median(KDTree(coordinates, balanced_tree=False).query(sample, k=[5])[0]))


def _stacked_share(coordinates: np.ndarray) -> float:
    """The share of spots with a neighbour far closer than chance would put it."""
    from scipy.spatial import KDTree

    if len(coordinates) < 20 or coordinates.shape[1] > 3:
        return 0.0
    sample = coordinates[:: max(1, len(coordinates) // 5000)]
    distance = KDTree(coordinates, balanced_tree=False).query(sample, k=13)[0]
    return float(np.mean(distance[:, 1] <= 0.15 ** (2 / coordinates.shape[1]) * 0.6 * distance[:, -1]))


@dataclass(frozen=True)
class Frame:
    """Each slide's centre, and one unit for all axes and slides: the spots' root mean square coordinate."""

    centre_ld: np.ndarray
    unit: float

    @classmethod
    def around(cls, coordinates: np.ndarray, library: np.ndarray) -> Self:
        centre_ld = np.stack([coordinates[library == k].mean(0) for k in range(library.max() + 1)])
        if all(np.ptp(coordinates[library == k], axis=0).max() == 0 for k in range(len(centre_ld))):
            raise ValueError(
                f"The coordinates of all {len(coordinates)} rows are identical within their slide. "
                "Pass the spatial_key of the entry that holds their positions."
            )
        return cls(centre_ld, float(np.sqrt(np.square(coordinates - centre_ld[library]).sum(1).mean() / 2)))

    def apply(self, coordinates: np.ndarray, library: np.ndarray) -> np.ndarray:
        if coordinates.shape[1] != self.centre_ld.shape[1]:
            raise ValueError(
                f"The fit has {self.centre_ld.shape[1]} coordinates for each spot, but the places have "
                f"{coordinates.shape[1]}. Give one row a place, with the same columns as at the fit."
            )
        # Rounding wipes out the float64 noise that another unit or origin leaves behind.
        return (np.rint((coordinates - self.centre_ld[library]) / self.unit * 2**20) / 2**20).astype(np.float32)

    def to_uns(self) -> dict[str, Any]:
        return {"centre": self.centre_ld, "unit": self.unit}

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        return cls(np.asarray(stored["centre"]), float(stored["unit"]))
