"""Small runs in each vendor's layout, written from arrays that the tests then expect back."""

import json
from dataclasses import dataclass, field

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from PIL import Image
from scipy.io import mmwrite


@dataclass
class Run:
    """Eight spots, of which the first six lie in tissue, and four genes, a control and an antibody."""

    seed: int = 0
    barcodes: list = field(default_factory=lambda: [f"AC{letter}T-1" for letter in "ABCDEFGH"])
    names = ("MBP", "CD4", "TBCE", "TBCE", "NegControl", "CD4")
    kinds = ("Gene Expression",) * 4 + ("Negative Control Probe", "Antibody Capture")
    in_tissue = 6

    def __post_init__(self):
        random = np.random.default_rng(self.seed)
        self.counts = random.poisson(2, (8, 6))
        self.xy = random.integers(400, 20000, (8, 2)) / 4

    def h5(self, path, n=6, **attributes):
        path.parent.mkdir(parents=True, exist_ok=True)
        matrix = sp.csr_matrix(self.counts[:n].astype(np.int32))
        with h5py.File(path, "w") as file:
            file.attrs.update(attributes)
            for name in ("data", "indices", "indptr"):
                file[f"matrix/{name}"] = getattr(matrix, name)
            file["matrix/shape"] = matrix.shape[::-1]
            file["matrix/barcodes"] = np.array(self.barcodes[:n], dtype="S")
            file["matrix/features/id"] = np.array([f"ID{k}" for k in range(6)], dtype="S")
            file["matrix/features/name"] = np.array(self.names, dtype="S")
            file["matrix/features/feature_type"] = np.array(self.kinds, dtype="S")

    def mtx(self, folder, n=6, prefix=""):
        folder.mkdir(parents=True, exist_ok=True)
        mmwrite(folder / f"{prefix}matrix.mtx", sp.coo_matrix(self.counts[:n].T), symmetry="general")
        (folder / f"{prefix}barcodes.tsv").write_text("".join(f"{b}\n" for b in self.barcodes[:n]))
        lines = (f"ID{k}\t{name}\t{kind}\n" for k, (name, kind) in enumerate(zip(self.names, self.kinds, strict=True)))
        (folder / f"{prefix}features.tsv").write_text("".join(lines))

    def positions(self):
        """In another order than the matrix, and beginning with a spot in tissue."""
        table = {
            "barcode": self.barcodes,
            "in_tissue": (np.arange(8) < self.in_tissue).astype(int),
            "array_row": np.arange(8) // 3,
            "array_col": np.arange(8) % 3,
            "pxl_row_in_fullres": self.xy[:, 1],
            "pxl_col_in_fullres": self.xy[:, 0],
        }
        return pd.DataFrame(table).iloc[[3, 7, 0, 5, 1, 6, 4, 2]]

    def images(self, folder, prefix="", sizes=("hires", "lowres")):
        folder.mkdir(parents=True, exist_ok=True)
        factors = {"tissue_hires_scalef": 0.02, "tissue_lowres_scalef": 0.01, "spot_diameter_fullres": 90.0}
        (folder / f"{prefix}scalefactors_json.json").write_text(json.dumps(factors))
        for size in sizes:
            side = {"hires": 100, "lowres": 50}[size]
            Image.new("RGB", (side, side), "pink").save(folder / f"{prefix}tissue_{size}_image.png")

    def visium(self, folder, sizes=("hires", "lowres")):
        self.h5(folder / "filtered_feature_bc_matrix.h5")
        self.images(folder / "spatial", sizes=sizes)
        self.positions().to_csv(folder / "spatial" / "tissue_positions.csv", index=False)
        return folder

    def check(self, adata):
        assert list(adata.obs_names) == [str(barcode) for barcode in self.barcodes[:6]]
        assert list(adata.var_names) == ["MBP", "CD4", "TBCE", "TBCE-1"]
        assert sp.issparse(adata.X)
        np.testing.assert_array_equal(adata.X.toarray(), self.counts[:6, :4])
        np.testing.assert_allclose(adata.obsm["spatial"], self.xy[:6], rtol=1e-12)


@pytest.fixture
def make_run():
    return Run


@pytest.fixture
def run():
    return Run()


STYLES = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: '"' + text[:-1].replace(",", '","').replace("\n", '"\n"') + '"',
    "blank rows": lambda text: text.replace("\n", "\n,,,\n \n"),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "uneven empty cells": lambda text: text.replace("\n", ",,\n", 2),
    "title": lambda text: "Slides of May,,,\n\n" + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "header case": lambda text: text.replace("x,y", "X,Y ").replace("sample,path", "Sample,PATH"),
}


@pytest.fixture(params=STYLES)
def style(request):
    """Rewrites a clean CSV text in one of the ways that spreadsheets save it."""
    return STYLES[request.param]
