"""Space Ranger's outputs: Visium spots, Visium HD bins or segmented cells, and aggregated runs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from PIL import Image

from stgp._io.files import InputError, open_file, parsing
from stgp._io.find import is_filtered
from stgp._io.join import rows_for
from stgp._io.table import ColumnTable, read_table
from stgp._io.tenx import read_matrix

_COLUMNS = ("barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres")
_XY = ("pxl_col_in_fullres", "pxl_row_in_fullres")


def read_visium(files: Mapping[str, Path], name: str) -> AnnData:
    adata = read_matrix(files)
    if "positions" in files:
        positions = read_table(files["positions"], _COLUMNS, default=_COLUMNS)
    else:
        positions = _cell_centres(files["outlines"])
    positions = rows_for(adata.obs_names, files["matrix"], positions, "barcode")
    adata.obsm["spatial"] = positions.numbers(*_XY)
    if "positions" in files:
        for column in _COLUMNS[1:4]:
            adata.obs[column] = positions.numbers(column)[:, 0].astype(np.int64)
        if not is_filtered(files["matrix"]):
            adata = adata[adata.obs["in_tissue"].to_numpy() == 1].copy()
    if adata.n_obs == 0:
        raise InputError(f"{positions.path} marks no spot of {files['matrix'].name} as in tissue.")
    if "aggregation" in files:
        libraries = read_table(files["aggregation"], ["library_id"]).texts("library_id")
        # `spaceranger aggr` ends each barcode with the number of its library's row.
        with parsing(files["aggregation"]):
            codes = [int(barcode.rpartition("-")[2]) - 1 for barcode in adata.obs_names]
            adata.obs["library_id"] = pd.Categorical.from_codes(codes, libraries)
        suffixes = {library: f"/{library}" for library in libraries}
    else:
        suffixes = {name: ""}
    views = {key: _images(files, suffix) for key, suffix in suffixes.items() if f"scalefactors{suffix}" in files}
    if views:
        adata.uns["spatial"] = views
    return adata


def _cell_centres(path: Path) -> ColumnTable:
    import shapely

    with parsing(path), open_file(path) as file:
        cells = json.load(file)["features"]
        centres = shapely.get_coordinates(shapely.centroid([shapely.geometry.shape(c["geometry"]) for c in cells]))
        barcodes = [f"cellid_{int(cell['properties']['cell_id']):09d}-1" for cell in cells]
        return ColumnTable(path, pd.DataFrame(centres, columns=list(_XY)).assign(barcode=barcodes))


def _images(files: Mapping[str, Path], suffix: str) -> dict[str, Any]:
    """One library's entry of `uns["spatial"]`, as scanpy and squidpy expect it."""
    with parsing(path := files[f"scalefactors{suffix}"]), open_file(path) as file:
        factors = {key: value for key, value in json.load(file).items() if value is not None}
    images = {}
    for size in ("hires", "lowres"):
        if f"{size}{suffix}" in files:
            with parsing(path := files[f"{size}{suffix}"]), open_file(path) as file, Image.open(file) as image:
                images[size] = np.asarray(image.convert("RGB"))
    # Their plots ask for "hires" by default, so the best image that there is goes by that name.
    if "hires" not in images and "lowres" in images and "tissue_lowres_scalef" in factors:
        images["hires"], factors["tissue_hires_scalef"] = images["lowres"], factors["tissue_lowres_scalef"]
    return {"images": images, "scalefactors": factors}
