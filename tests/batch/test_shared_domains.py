import base64
import io
import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import stgp


def colours_in(png):
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")).reshape(-1, 3)
    return {"#{:02x}{:02x}{:02x}".format(*pixel) for pixel in np.unique(pixels, axis=0)}


def test_a_joint_run_gives_shares_one_palette_and_a_file_to_compare(fit, slides, tmp_path, fitted):
    out, sheet = tmp_path / "out", tmp_path / "sheet.csv"
    rows = ["007,in/a.h5ad,01,=ill,61", "<b>,in/b.h5ad,02,=ill,", "c,in/c.h5ad,03,well,7.5", "d,in/a.h5ad,04,well,40"]
    sheet.write_text("\n".join(["sample,path,patient,condition,=<i>age", *rows]))
    assert list(fit(sheet, joint=True)["status"]) == ["ok"] * 5
    joint = ad.read_h5ad(out / "joint.h5ad")
    assert list(joint.obs["patient"]) == list(np.repeat(["01", "02", "03", "04"], 80))
    np.testing.assert_array_equal(joint.obs["=<i>age"], np.repeat([61, np.nan, 7.5, 40], 80))
    assert set(ad.read_h5ad(out / "c.h5ad").obs["condition"]) == {"well"}
    assert set(stgp.tl.compare(joint, "condition", sample_key="patient")["group"]) == {"=ill", "well"}

    shares = pd.read_csv(out / "domain_shares.csv", dtype={"sample": str, "patient": str}, index_col="sample")
    expected = pd.crosstab(joint.obs["sample"], joint.obs["mogp_domain"], normalize="index")
    assert list(shares.index) == list(expected.index) == ["007", "<b>", "c", "d"]
    np.testing.assert_allclose(shares[[f"domain_{name}" for name in expected]], expected)
    assert shares.loc["007", ["patient", "condition", "'=<i>age", "n_spots"]].tolist() == ["01", "'=ill", 61, 80]

    page, table = (out / "index.html").read_text(), (out / "domain_shares.csv").read_text()
    assert "<b>" not in page and "<th>=&lt;i&gt;age</th>" in page and "<td>01</td>" in page and ">nan<" not in page
    assert re.findall(r'"number">([\d.]+%)<', page) == [f"{share:.1%}" for share in expected.to_numpy().ravel()]
    palette, maps = joint.uns["mogp_domain_colors"], re.findall(r'base64,([^"]+)"[^>]*"Shared domains', page)
    for png, share_k in zip(maps, expected.to_numpy(), strict=True):
        assert colours_in(png) & set(palette) == set(palette[share_k > 0])

    (out / "domain_shares.csv").unlink()
    fit(sheet, joint=True)
    assert len(fitted) == 5 and (out / "domain_shares.csv").read_text() == table
    assert (out / "index.html").read_text().split("<h2>Fits")[0] == page.split("<h2>Fits")[0]


def test_a_rerun_notices_a_changed_cell(fit, slides, tmp_path):
    sheet = pd.DataFrame({"sample": ["a", "b"], "path": slides[:2], "condition": ["ill", None]})
    fit(sheet)
    assert ad.read_h5ad(tmp_path / "out/b.h5ad").obs["condition"].isna().all()
    assert list(fit(sheet.fillna("well"))["message"].str.startswith("Skipped")) == [True, False]
    assert set(ad.read_h5ad(tmp_path / "out/b.h5ad").obs["condition"]) == {"well"}
    assert not (tmp_path / "out/domain_shares.csv").exists()


def test_a_slides_own_columns_are_never_lost(fit, slides, tmp_path):
    adata = ad.read_h5ad(slides[0])
    adata.obs = adata.obs.assign(condition="old", patient=3, section=np.repeat(["x", "y"], 40))
    adata.write_h5ad(slides[0])
    sheet = pd.DataFrame({"sample": ["a"], "path": slides[:1], "condition": "new", "patient": 3, "section": "s"})
    message = fit(sheet, library_key="section")["message"][0]
    assert "'condition_in_input'" in message and "'section_in_sheet'" in message and "patient" not in message
    obs = ad.read_h5ad(tmp_path / "out/a.h5ad").obs
    names = ["condition", "condition_in_input", "patient", "section_in_sheet"]
    assert obs[names].drop_duplicates().to_numpy().tolist() == [["new", "old", "3", "s"]]
    assert list(obs["section"]) == list(adata.obs["section"])


def test_a_slide_from_outside_the_sheet_has_missing_values(fit, slides, tmp_path):
    (tmp_path / "sheet.csv").write_text("sample,path,condition,n_spots\nb,in/b.h5ad,ill,4\n")
    fit(slides[:1], samples=tmp_path / "sheet.csv", joint=True, n_domains=2)
    obs = ad.read_h5ad(tmp_path / "out/joint.h5ad").obs
    assert obs[["condition", "n_spots"]][:80].isna().all(axis=None) and set(obs["condition"][80:]) == {"ill"}
    shares = pd.read_csv(tmp_path / "out/domain_shares.csv")
    assert list(shares["n_spots"]) == [80, 80] and shares["n_spots_in_sheet"][1] == 4


def test_a_sheet_is_not_overwritten_by_the_shares(fit, slides, tmp_path):
    (tmp_path / "domain_shares.csv").write_text("sample,path\na,in/a.h5ad\nb,in/b.h5ad\n")
    with pytest.raises(ValueError, match="would change the input"):
        fit(tmp_path / "domain_shares.csv", out=tmp_path, joint=True)
