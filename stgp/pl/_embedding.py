from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection

from stgp._data.lookup import UnknownNameError, get_entry, positions, suggest
from stgp._data.matrix import evenly, get_matrix, read_columns
from stgp._data.mogp.view import FitView
from stgp._data.space import as_coordinates
from stgp.pl._colours import SD_COLOURS, SIGNED_COLOURS, Scale, as_text, robust_range
from stgp.pl._expression import expression_scale
from stgp.pl._figure import one_panel
from stgp.pl._fits import pick_fit, sd_label
from stgp.pl._points import draw_points
from stgp.pl._tissue import Layer, Tissue, images_of, tissue_of, tissue_of_mogp
from stgp.tl._mogp_plot_values import fitted_values

_MAX_ELLIPSES = 10_000


def embedding(
    data: Any,
    color: str | None = None,
    *,
    basis: str = "latent",
    components: int | Iterable[int] | None = None,
    library_key: str | None = None,
    image: bool = True,
    key: str | None = None,
    ax: Axes | None = None,
) -> Axes | np.ndarray:
    """Plot the spots or cells in a fit's latent space, or that space on the tissue.

    Each cell of a GPLVM has an ellipse of one posterior sd around it (10,000 of them, if there are more).

    Parameters
    ----------
    data
        An AnnData fitted by :func:`stgp.tl.fit_mogp`, or an AnnData or MuData by :func:`stgp.tl.fit_gplvm`.
    color
        A column of `obs`, a gene or other feature, or `"uncertainty"`. A gene that `fit_mogp` fitted is shown as
        fitted, at the median depth; any other as it is in `X`. In the latent space the default is the domains
        if :func:`stgp.tl.domains` has run, else the uncertainty. On the tissue it is a map of each component.
    basis
        `"latent"`, or the `obsm` entry with positions on the tissue, usually `"spatial"`.
    components
        The latent dimensions, counted from 1. By default those that vary most: two, or three on the tissue.
    library_key
        The `obs` column that gives each slide its own panel on the tissue. By default the fit's, if it had one.
    image
        Draw the histology from `uns["spatial"]` behind the tissue, if there is any.
    key
        The fit's `key_added`. By default `"mogp"`, or else the only fit.
    ax
        Where to draw a single panel.

    Returns
    -------
    The Axes of a single panel, or an array of components by slides without its axes of length one.

    Examples
    --------
    >>> import stgp
    >>> adata = stgp.datasets.simulate(300, 30)
    >>> stgp.tl.fit_mogp(adata, progress=False)
    >>> ax = stgp.pl.embedding(adata, color="domain")
    """
    key, stored = pick_fit(data, key, ("mogp", "gplvm"))
    view = FitView(data, key) if stored["model"] == "mogp" else None
    latent_nd = np.asarray(get_entry(data.obsm, f"X_{key}", "obsm"))
    sd_nd = None if view else np.asarray(get_entry(data.obsm, f"{key}_sd", "obsm"))
    if basis != "latent":
        tissue = _tissue(data, view, basis, library_key, image)
        if color is not None:
            return tissue.plot([_colour(data, view, sd_nd, color)], ax)
        shown = _components(latent_nd, components, 3 if ax is None else 1)
        return tissue.plot([_component_layer(latent_nd[:, d], f"latent {d + 1}") for d in shown], ax)

    shown = _components(latent_nd, components, 2)
    if len(shown) != min(2, latent_nd.shape[1]):
        raise ValueError(f"The latent space is drawn in two components, not {len(shown)}. Pass components=(1, 2).")
    default = f"{key}_domain" if f"{key}_domain" in data.obs else "uncertainty"
    layer = _colour(data, view, sd_nd, color or default)
    span = np.ptp(latent_nd[:, shown], axis=0) + 1e-12
    ax = one_panel(ax, 5.8, 0.9 + float(np.clip(4 * span[-1] / span[0], 2, 4)))
    ax.set_xlabel(f"latent {shown[0] + 1}")
    ax.set_title(as_text(layer.title), fontsize="medium")
    if len(shown) == 1:
        _draw_one_dimension(ax, latent_nd[:, 0], _colour(data, view, sd_nd, "uncertainty"), layer)
    else:
        ax.set_ylabel(f"latent {shown[1] + 1}")
        _draw_plane(ax, latent_nd[:, shown].astype(np.float64), None if sd_nd is None else sd_nd[:, shown], layer)
    return ax


def _components(latent_nd: np.ndarray, components: Any, n_default: int) -> list[int]:
    n_latent = latent_nd.shape[1]
    if components is None:
        spread_d = latent_nd[evenly(len(latent_nd), 50_000)].var(0)
        return sorted(np.argsort(-spread_d, kind="stable")[:n_default].tolist())
    asked = list(components) if isinstance(components, Iterable) else [components]
    if not asked or not all(isinstance(d, Integral) and 1 <= int(d) <= n_latent for d in asked):
        raise ValueError(f"components must be whole numbers from 1 to {n_latent}, not {components!r}.")
    return [int(d) - 1 for d in asked]


def _component_layer(values: np.ndarray, name: str) -> Layer:
    reach = max(map(abs, robust_range(values)))
    return Layer(name, values, Scale.continuous(values, name, SIGNED_COLOURS, limits=(-reach, reach)))


def _draw_plane(ax: Axes, xy: np.ndarray, sd_n2: np.ndarray | None, layer: Layer) -> None:
    extent = float(np.ptp(xy, axis=0).max()) or 1.0
    diameter = extent * float(np.clip(0.55 / np.sqrt(len(xy)), 0.002, 0.025))
    if sd_n2 is not None:
        rows = evenly(len(xy), _MAX_ELLIPSES)
        opacity = float(np.clip(5 / np.sqrt(len(rows)), 0.06, 0.3))
        colours = layer.scale.cmap(layer.scale.norm(np.ma.masked_invalid(layer.values[rows])), alpha=opacity)
        widths, heights = 2 * sd_n2[rows].T
        halos = EllipseCollection(
            widths, heights, 0, units="xy", offsets=xy[rows], offset_transform=ax.transData, facecolors=colours
        )
        halos.set(linewidth=0, rasterized=True, zorder=0.5)
        ax.add_collection(halos, autolim=False)
        which = "" if len(rows) == len(xy) else f", for {len(rows):,} cells"
        ax.set_title(", ".join(filter(None, (ax.get_title(), f"ellipses: 1 sd{which}"))), fontsize="medium")
        diameter *= 0.7
    artist = draw_points(ax, xy, layer.values, layer.scale, diameter)
    low, high = xy.min(0) - 0.05 * extent, xy.max(0) + 0.05 * extent
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    layer.scale.explain(artist, [ax])


def _draw_one_dimension(ax: Axes, latent_n: np.ndarray, sd: Layer, layer: Layer) -> None:
    scale = layer.scale
    artist = ax.scatter(
        latent_n, sd.values, 8, layer.values, cmap=scale.cmap, norm=scale.norm, lw=0, plotnonfinite=True
    )
    ax.set_ylabel(sd.scale.label)
    scale.explain(artist, [ax])


def _holders(data: Any) -> Mapping[str, Any]:
    """The object itself, then a MuData's modalities."""
    return {"": data, **getattr(data, "mod", {})}


def _aligned(data: Any, holder: Any, values: Any) -> Any:
    """A modality's Series or DataFrame in the order of the whole object, with NaN for cells that it lacks."""
    return (
        values if holder.obs_names.equals(data.obs_names) else values.set_axis(holder.obs_names).reindex(data.obs_names)
    )


def _tissue(data: Any, view: FitView | None, basis: str, library_key: str | None, image: bool) -> Tissue:
    if view is not None and library_key is None:
        return tissue_of_mogp(view, image, basis)
    holder = next((holder for holder in _holders(data).values() if basis in holder.obsm), data)
    entry = _aligned(data, holder, pd.DataFrame(get_entry(holder.obsm, basis, "obsm")))
    return tissue_of(data, as_coordinates(entry, f"obsm[{basis!r}]"), library_key, images_of(holder, basis, image))


def _colour(data: Any, view: FitView | None, sd_nd: np.ndarray | None, color: str) -> Layer:
    if not isinstance(color, str):
        raise TypeError(f"color must be one name, not a {type(color).__name__}. Call once for each, with ax=.")
    if color == "uncertainty":
        if view is not None:
            values, label = view.uncertainty, sd_label(view)
        else:
            values, label = np.sqrt(np.square(np.asarray(sd_nd)).mean(1)), "sd of the latent position"
        return Layer("", values, Scale.continuous(values, label, SD_COLOURS))
    holders = _holders(data)
    prefix, _, rest = color.partition(":")
    searched = [(holder, color) for holder in holders.values()] + (
        [(holders[prefix], rest)] if prefix in holders else []
    )
    for holder, name in searched:
        if name in holder.obs:
            return Layer(
                "", *Scale.of_column(_aligned(data, holder, get_entry(holder.obs, name, "obs")), color, data.uns)
            )
    found = [(holder, name) for holder, name in searched if not hasattr(holder, "mod") and name in holder.var_names]
    if len(found) > 1:
        raise ValueError(f"{color!r} is a feature of several modalities. Name one, as in 'MODALITY:{color}'.")
    if not found:
        known = [name for holder in holders.values() for name in (*holder.obs.columns, *holder.var_names)]
        raise UnknownNameError(f"{color!r} is neither a column of obs nor a feature. {suggest(color, known)}")
    holder, name = found[0]
    column = positions([name], holder.var_names, "gene", "var_names")
    if view is not None and (output := view.output_of_gene[column])[0] >= 0:
        values = fitted_values(view, output)[0][:, 0]
        return Layer(f"{color} fitted", values, expression_scale(view, values))
    measured = pd.Series(read_columns(get_matrix(holder, None), column).toarray()[:, 0])
    values = _aligned(data, holder, measured).to_numpy(dtype=np.float64)
    return Layer(color, values, Scale.continuous(values, "value in X"))
