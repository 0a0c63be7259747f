import anndata as ad
import pandas as pd
import pytest
from click.testing import CliRunner

import stgp
from stgp._cli import main


@pytest.fixture
def path(tmp_path):
    adata = stgp.datasets.simulate(200, 20, depth=2000)
    adata.var_names = [f"=<b>{name}" for name in adata.var_names]
    adata.write_h5ad(tmp_path / "slide.h5ad")
    return tmp_path / "slide.h5ad"


def test_the_flag_writes_a_table_that_is_safe_and_a_section_of_the_report(fit, path, tmp_path):
    out = tmp_path / "out"
    flags = ["--markers", "--n-domains", "3", "--max-epochs", "2", "--no-calibration", "--quiet"]
    assert CliRunner().invoke(main, ["fit", str(path), "--out", str(out), *flags]).exit_code == 0
    table, stored = pd.read_csv(out / "slide.markers.csv"), ad.read_h5ad(out / "slide.h5ad").uns["mogp_markers"]
    assert len(table) == 60 and table["gene"][:20].tolist() == [f"'{name}" for name in stored["names"]["0"]]
    assert table["qval"][:20].tolist() == pytest.approx(stored["pvals_adj"]["0"])
    page = (out / "slide.html").read_text()
    assert 'href="slide.markers.csv"' in page and "=&lt;b&gt;gene_" in page.split("<h2>Markers")[1].split("<h2>")[0]


def test_a_slide_is_done_only_with_its_table(fit, path, tmp_path):
    fit([path], n_domains=2)
    assert "Skipped" not in fit([path], n_domains=2, markers=True)["message"][0]
    assert "Skipped" in fit([path], n_domains=2, markers=True)["message"][0]
    (tmp_path / "out/slide.markers.csv").unlink()
    fit([path], n_domains=2, markers=True)
    assert (tmp_path / "out/slide.markers.csv").is_file()


def test_one_domain_keeps_its_fit_and_says_why_it_has_no_markers(fit, path, tmp_path):
    summary = fit([path], n_domains=1, markers=True)
    assert summary["status"][0] == "ok" and "No markers" in summary["message"][0]
    assert pd.read_csv(tmp_path / "out/slide.markers.csv").empty
