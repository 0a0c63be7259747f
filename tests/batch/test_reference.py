import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import stgp
from stgp._cli import main


@pytest.fixture(scope="module")
def tissue():
    tissue = stgp.datasets.simulate(450, 24, depth=600)
    tissue.obs["layer"] = tissue.obs.pop("domain")
    return tissue


@pytest.fixture(scope="module")
def atlas(tissue):
    return stgp.tl.fit_mogp(tissue[::3].copy(), max_epochs=30, n_blocks=0, progress=False, copy=True)


@pytest.fixture
def reference(atlas, tmp_path):
    atlas.write_h5ad(tmp_path / "atlas.h5ad")
    return tmp_path / "atlas.h5ad"


@pytest.fixture
def sheet(tissue, tmp_path):
    for name, start in (("a", 1), ("b", 2)):
        ad.AnnData(
            tissue.X[start::3], var=tissue.var[[]], obsm={"spatial": tissue.obsm["spatial"][start::3]}
        ).write_h5ad(tmp_path / f"{name}.h5ad")
    (tmp_path / "sheet.csv").write_text("sample,path,patient\na,a.h5ad,007\nb,b.h5ad,12\n")
    return tmp_path / "sheet.csv"


@pytest.fixture
def ingest(fit):
    return lambda slides, reference, **options: fit(slides, reference=reference, max_epochs=None, **options)


def skipped(summary):
    assert set(summary["status"]) == {"ok"}, list(summary["message"])
    return list(summary["message"].str.startswith("Skipped"))


def test_slides_take_the_references_domains_and_labels(ingest, sheet, reference, atlas, tmp_path, fitted):
    out, before = tmp_path / "out", reference.read_bytes()
    stgp.read(tmp_path / "a.h5ad")[:, :5].copy().write_h5ad(tmp_path / "few.h5ad")
    summary = ingest(tmp_path / "few.h5ad", reference, samples=sheet, n_domains=3, carry="layer")
    assert list(summary["status"]) == ["failed", "ok", "ok"] and fitted == []
    assert "Too few shared genes" in pd.read_csv(out / "summary.csv")["message"][0]
    assert reference.read_bytes() == before

    known, expected = atlas.copy(), stgp.read(tmp_path / "a.h5ad")
    stgp.tl.domains(known, 3)
    stgp.tl.ingest(expected, known, obs=["mogp_domain", "layer"], progress=False)
    written, copy = ad.read_h5ad(out / "a.h5ad"), ad.read_h5ad(out / "reference/fit.h5ad")
    pd.testing.assert_frame_equal(written.obs[expected.obs.columns], expected.obs)
    np.testing.assert_array_equal(written.obsm["X_mogp"], expected.obsm["X_mogp"])
    assert written.obs[["sample", "patient"]].drop_duplicates().to_numpy().tolist() == [["a", "007"]]
    assert list(written.uns["mogp_domain_colors"]) == list(copy.uns["mogp_domain_colors"])
    assert copy.X is None and not any(copy.layers) and "<th>layer</th>" in (out / "a.html").read_text()
    shares = pd.read_csv(out / "domain_shares.csv", index_col="sample").filter(like="domain_")
    assert list(shares.index) == ["a", "b"]
    np.testing.assert_allclose(shares.loc["a"], expected.obs["mogp_domain"].value_counts(normalize=True, sort=False))


@pytest.mark.slow
def test_a_rerun_skips_until_the_reference_changes(ingest, sheet, reference, atlas, tmp_path, monkeypatch):
    out, known = tmp_path / "out", atlas.copy()
    ingest(sheet, reference, n_domains=3)
    page = (out / "index.html").read_text().split("<h2>Fits")[0]
    stgp.tl.domains(known, 2)
    monkeypatch.setattr(stgp.tl, "domains", None)
    assert skipped(ingest(sheet, reference, n_domains=3)) == [True, True]
    assert (out / "index.html").read_text().split("<h2>Fits")[0] == page and page.count("Shared domains of") == 2

    known.obs["mogp_domain"] = known.obs["mogp_domain"].cat.rename_categories(["<b>", "=x"])
    known.uns["mogp_domain_colors"] = ["red", "#123456"]
    known.write_h5ad(reference)
    assert skipped(ingest(sheet, reference)) == [False, False]
    assert list(pd.read_csv(out / "domain_shares.csv"))[-2:] == ["domain_<b>", "domain_=x"]
    page = (out / "index.html").read_text()
    assert 'background: #ff0000"></span>&lt;b&gt;' in page and "<b>" not in page


def test_a_reference_in_memory_is_left_as_it_was(ingest, sheet, atlas, tmp_path):
    known = atlas.copy()
    for is_done in (False, True):
        assert skipped(ingest([tmp_path / "a.h5ad"], known, n_domains=2)) == [is_done]
    assert list(known.obs) == list(atlas.obs) and set(known.uns) == set(atlas.uns)
    assert "mogp_domain" not in known.uns["mogp"]["written"]["obs"]


def test_the_reference_is_never_overwritten(ingest, sheet, reference, tmp_path):
    before, inside = reference.read_bytes(), tmp_path / "out/reference/fit.h5ad"
    with pytest.raises(ValueError, match=r"would change the input .*atlas\.h5ad"):
        ingest({"atlas": tmp_path / "a.h5ad"}, reference, out=tmp_path)
    inside.parent.mkdir(parents=True)
    inside.write_bytes(before)
    with pytest.raises(ValueError, match="would change the input"):
        ingest(sheet, inside)
    with pytest.raises(ValueError, match="not written by a batch"):
        ingest(sheet, reference)
    assert reference.read_bytes() == inside.read_bytes() == before


def with_domains(adata):
    adata.obs["mogp_domain"] = pd.Categorical(np.arange(adata.n_obs) % 2)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (None, "--reference gone.h5ad", "reference .*gone.h5ad does not exist"),
        (None, "--reference sheet.csv", "not a saved fit"),
        (None, "--reference .", "not a saved fit"),
        (None, "--reference a.h5ad", "holds no T-LVMOGP fit"),
        (lambda adata: adata.uns["mogp"].update(model="dgp"), "", "holds no T-LVMOGP fit"),
        (lambda adata: adata.uns["mogp"].update(format_version=99), "", "format version 99"),
        (lambda adata: adata.obsm.pop("X_mogp_spatial"), "", "cannot be used.*X_mogp_spatial"),
        (with_domains, "--n-domains 3", "has 2 domains"),
        (None, "--key-added other", "no T-LVMOGP fit called 'other'"),
        (None, "--joint", "Give one of them"),
        (None, "--likelihood nb", "--likelihood.* cannot be chosen"),
        (None, "--genes all", "--genes.* cannot be chosen"),
        (None, "--max-epochs 30", "--max-epochs.* cannot be chosen"),
        (None, "--size-factor none", "--size-factor.* cannot be chosen"),
        (None, "--carry layr", "Did you mean 'layer'"),
        (None, "--carry mogp_uncertainty", "only labels"),
        (None, "--carry layer --covariates layer", "'layer' cannot be carried over"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(
    sheet, atlas, tmp_path, monkeypatch, change, flags, message
):
    monkeypatch.chdir(tmp_path)
    known = atlas.copy()
    if change:
        change(known)
    known.write_h5ad("atlas.h5ad")
    result = CliRunner().invoke(main, f"fit --samples sheet.csv --out out --reference atlas.h5ad {flags}")
    assert result.exit_code == 1 and re.fullmatch(f"Error: .*{message}.*\n", result.output)
    assert not (tmp_path / "out").exists()


def test_carry_needs_a_reference(fit, sheet):
    with pytest.raises(ValueError, match="Give reference"):
        fit(sheet, carry="layer")


@pytest.mark.slow
def test_workers_run_every_step_on_a_joint_reference(sheet, tissue, tmp_path):
    known = tissue[::3].copy()
    known.obs["sample"] = np.resize(["x", "y"], known.n_obs)
    stgp.tl.fit_mogp(known, library_key="sample", key_added="atlas", max_epochs=30, progress=False)
    known.write_h5ad(reference := tmp_path / "joint.h5ad")
    steps = {"n_domains": 3, "markers": True, "spatial_genes": True, "carry": "layer", "progress": False}
    summary = stgp.batch.fit({"c": tmp_path / "a.h5ad"}, tmp_path, reference=reference, jobs=2, **steps)
    assert list(summary["status"]) == ["ok"], list(summary["message"])
    assert 0.8 < summary["heldout_coverage"][0] <= 1 and summary["n_spatial_genes"][0] > 0
    written = ad.read_h5ad(tmp_path / "c.h5ad")
    assert (written.obs["layer"].to_numpy() == tissue.obs["layer"][1::3].to_numpy()).mean() > 0.6
    assert set(pd.read_csv(tmp_path / "c.markers.csv", dtype=str)["group"]) == set(written.obs["atlas_domain"])
    assert 'alt="Map: layer"' in (tmp_path / "c.html").read_text()
    assert pd.read_csv(tmp_path / "domain_shares.csv")["n_spots"].tolist() == [150]
