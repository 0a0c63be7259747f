"""What a path holds, and which reader opens it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anndata import AnnData

from stgp._data.options import check_count
from stgp._io import stores
from stgp._io.files import InputError, is_gzipped, kind_of
from stgp._io.find import find_run, is_run_file, run_name
from stgp._io.two_tables import read_two_tables
from stgp._io.visium import read_visium
from stgp._io.xenium import read_xenium

PathLike = str | os.PathLike[str]
TABLE_KINDS = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")


@dataclass(frozen=True)
class SlideSource:
    """A slide that has been found and not yet read. `inputs` are the files and stores that `load` depends on."""

    inputs: tuple[Path, ...]
    load: Callable[[], AnnData]


def read(path: PathLike, *, bin_size: int | None = None, coordinates: PathLike | None = None) -> AnnData:
    r"""Read a slide's counts and positions.

    Parameters
    ----------
    path
        The output folder of a Visium, Visium HD or Xenium run (or its matrix file, where several runs share a
        folder); an `.h5ad` file; an AnnData or SpatialData `.zarr` store; or a CSV or TSV table of counts.
    bin_size
        For Visium HD, the side of a bin in µm. By default 8, or the only size that there is.
    coordinates
        For a table of counts, the table that has each spot's name, `x`, `y` and perhaps `z`.

    Returns
    -------
    An `.h5ad` file or a store as it was saved. Otherwise:

    `X`
        The counts of the genes, as sparse float32. Control probes and codewords are left out.
    `obsm["spatial"]`
        x and y: pixels of the full-resolution image for Visium, µm for Xenium.
    `obs`
        The other columns of the file of positions, and those of a table of counts that are not genes, such as
        `total_counts`. Labels such as `007` or section `1.10` stay text.
    `obsm["protein"]`
        Antibody counts or intensities, if the run has any.
    `uns["spatial"]`
        Visium's images and scale factors, for the plots of scanpy and squidpy.

    Examples
    --------
    >>> from pathlib import Path
    >>> import stgp
    >>> _ = Path("counts.csv").write_text("spot,MBP,PLP1\na,0,12\nb,3,0\n")
    >>> _ = Path("xy.csv").write_text("spot,x,y,section\nb,110.5,98,1.10\na,12,40.25,1.1\n")
    >>> adata = stgp.read("counts.csv", coordinates="xy.csv")
    >>> adata.var_names.tolist(), adata.obs["section"].tolist()
    (['MBP', 'PLP1'], ['1.1', '1.10'])
    >>> adata.obsm["spatial"].tolist()
    [[12.0, 40.25], [110.5, 98.0]]
    """
    return locate(path, bin_size=bin_size, coordinates=coordinates).load()


def locate(path: PathLike, *, bin_size: int | None = None, coordinates: PathLike | None = None) -> SlideSource:
    check_count("bin_size", bin_size, optional=True)
    path = _existing(path)
    is_table = path.is_file() and kind_of(path) in TABLE_KINDS
    is_run = is_run_file(path) if path.is_file() else not stores.is_zarr(path)
    if coordinates is not None and not is_table:
        raise InputError(f"Coordinates go with a CSV or TSV table of counts, and {path} is not one. Leave them out.")
    if is_run:
        files = find_run(path, bin_size)
        is_xenium = "cells" in files and "positions" not in files
        load = partial(read_xenium, files) if is_xenium else partial(read_visium, files, slide_name(path))
        return SlideSource(tuple(files.values()), load)
    if bin_size is not None:
        raise InputError(f"{path} has no bins. bin_size is for Visium HD's binned_outputs.")
    if is_table:
        if coordinates is None:
            raise InputError(f"{path} is taken for a table of counts, which needs a table of coordinates. Give one.")
        return SlideSource((path, _existing(coordinates)), partial(read_two_tables, path, _existing(coordinates)))
    if path.is_dir():
        table = stores.find_table(path)
        store = table.parent.parent
        elements = [store / kind for kind in ("shapes", "labels", "points") if stores.is_zarr(store / kind)]
        needed = [] if (table / "obsm" / "spatial").exists() else elements
        return SlideSource((table, *needed), partial(stores.read_zarr, table))
    if path.suffix.lower() == ".h5ad":
        return SlideSource((path,), partial(stores.read_h5ad, path))
    remedy = "Unpack it first." if path.suffix.lower() in (".gz", ".zip", ".tar", ".tgz") else ""
    raise InputError(
        f"{path} is not a run's folder, an .h5ad file, a .zarr store or a CSV or TSV table. {remedy}".strip()
    )


def slide_name(path: PathLike) -> str:
    """A name for the slide at `path`, which need not exist."""
    path = absolute(path)
    if is_run_file(path) or (kind_of(path) not in (".h5ad", ".zarr", *TABLE_KINDS) and not path.is_file()):
        return run_name(path)
    return (path.with_suffix("") if is_gzipped(path) else path).stem


def absolute(path: PathLike) -> Path:
    """Links are kept, because the name that the user gave a link is the name that they expect."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of a file or a folder, not a {type(path).__name__}.")
    given = Path(os.path.expanduser(path))
    return given.resolve() if ".." in given.parts else given.absolute()


def _existing(path: PathLike) -> Path:
    if not (found := absolute(path)).exists():
        raise FileNotFoundError(f"{found} does not exist.")
    return found
