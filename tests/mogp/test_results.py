import random
from pathlib import Path

import anndata as ad
import numpy as np
import pyro
import pytest
import torch
from mogp_cases import assert_same_fit, quick, slide

import stgp

PLACES = np.array([[310.0, 420.0], [-2000.0, 90.0]])


def test_what_a_fit_writes(adata):
    assert quick(adata, copy=False) is None
    assert adata.obsm["X_mogp"].shape == adata.obsm["X_mogp_spatial"].shape == (120, 4)
    assert (np.diff(adata.obsm["X_mogp"].var(0)) <= 0).all()
    assert adata.varm["mogp_latent"].shape == adata.varm["mogp_latent_sd"].shape == (12, 4)
    assert (adata.var[["mogp_dispersion", "mogp_zero_inflation"]] > 0).all(axis=None)
    assert len(adata.uns["mogp"]["history"]["loss"]) == 4
    assert adata.uns["mogp"]["params"]["likelihood"] == "zinb"
    sd = stgp.tl.predict_mogp(adata).layers["sd"]
    np.testing.assert_allclose(adata.obs["mogp_uncertainty"], sd.mean(1), rtol=1e-5)


def test_embedding_distances_are_distances_in_log_expression(fitted):
    predicted = stgp.tl.predict_mogp(fitted, size_factor="median")
    log_median, embedding = np.log(predicted.layers["lower"] * predicted.layers["upper"]) / 2, fitted.obsm["X_mogp"]
    distances = [np.linalg.norm(rows - rows[0], axis=1) for rows in (log_median, embedding)]
    np.testing.assert_allclose(*distances, atol=1e-4)


def test_the_seed_decides_and_global_state_is_left_alone(adata, reference):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
        return generators, torch.get_num_threads(), torch.get_default_dtype(), list(pyro.get_param_store())

    torch.set_default_dtype(torch.float64)
    try:
        before = state()
        other = quick(adata, rng=1)
        with torch.no_grad():
            again = quick(adata)
        assert_same_fit(again, reference)
        stgp.tl.sample_mogp(again, PLACES)
        assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert not np.array_equal(other.obsm["X_mogp"], reference.obsm["X_mogp"])
    assert "mogp" not in adata.uns


@pytest.mark.parametrize(
    ("form", "embedding", "labelled"),
    [
        ("h5ad", "split", False),
        ("h5ad", "split", True),
        ("h5ad", "joint", True),
        ("zarr", "split", False),
        ("zarr", "joint", True),
    ],
)
def test_a_saved_fit_predicts_the_same(adata, form, embedding, labelled, tmp_path):
    adata.obs["slide"], adata.obs["kind"] = np.repeat(["a/1", "é 2"], 60), np.tile(["T/NK", "β"], 60)
    adata.var_names = [f"é/{name}" for name in adata.var_names]
    options = {"library_key": "slide", "covariates": ["kind", "true_size_factor"]} if labelled else {}
    adata = quick(adata, embedding=embedding, max_epochs=1, **options)
    getattr(adata, f"write_{form}")(tmp_path / f"fit.{form}")
    loaded = getattr(ad, f"read_{form}")(tmp_path / f"fit.{form}")
    for at in (None, adata[50:70]):
        found, expected = stgp.tl.predict_mogp(loaded, at), stgp.tl.predict_mogp(adata, at)
        np.testing.assert_array_equal((found.X, found.layers["sd"]), (expected.X, expected.layers["sd"]))
    stgp.tl.denoise(loaded)
    loaded.write_h5ad(tmp_path / "again.h5ad")


@pytest.mark.parametrize("name", ["mogp_split_v1", "mogp_joint_v1"])
def test_a_fit_stored_by_a_release_still_opens(name):
    stored = ad.read_h5ad(Path(__file__).parents[1] / "fixtures" / f"{name}.h5ad")
    for at, kind in ((None, "fitted"), (stored, "new")):
        predicted = stgp.tl.predict_mogp(stored, at)
        np.testing.assert_allclose(predicted.X, stored.layers[f"{kind}_mean"], rtol=2e-3)
        np.testing.assert_allclose(predicted.layers["sd"], stored.layers[f"{kind}_sd"], rtol=2e-3)


def test_subset_and_reordered_rows_are_the_right_rows(fitted):
    spots, genes = [90, 3, 41], [7, 0, 2]
    part = fitted[spots, genes].copy()
    found = stgp.tl.predict_mogp(part)
    assert found.obs_names.equals(part.obs_names) and found.var_names.equals(part.var_names)
    np.testing.assert_allclose(found.X, stgp.tl.predict_mogp(fitted).X[spots][:, genes], rtol=1e-5)
    np.testing.assert_allclose(stgp.tl.predict_mogp(fitted, genes=list(part.var_names)).X[spots], found.X, rtol=1e-5)
    stgp.tl.denoise(part)
    stgp.tl.denoise(fitted)
    np.testing.assert_allclose(part.layers["mogp_denoised"], fitted[spots, genes].layers["mogp_denoised"], rtol=1e-5)


def test_an_unknown_spot_is_refused(fitted):
    fitted.obs_names = ["stranger", *fitted.obs_names[1:]]
    with pytest.raises(KeyError, match="'stranger' is not in the fit"):
        stgp.tl.predict_mogp(fitted)


def test_a_newer_format_is_refused(fitted):
    fitted.uns["mogp"]["format_version"] = 99
    with pytest.raises(ValueError, match=r"version 99.*version 2\b"):
        stgp.tl.predict_mogp(fitted)


def test_key_added_and_refit(fitted):
    fitted = quick(fitted, key_added="foo", likelihood="nb")
    stgp.tl.denoise(fitted)
    stgp.tl.denoise(fitted, key="foo")
    assert {"X_foo", "X_foo_spatial"} <= set(fitted.obsm) and "foo_uncertainty" in fitted.obs
    fitted = quick(fitted)
    assert "mogp_denoised" not in fitted.layers and "mogp_denoised" not in fitted.var
    assert "foo_denoised" in fitted.layers
    with pytest.raises(KeyError, match="Did you mean 'foo'"):
        stgp.tl.predict_mogp(fitted, key="fooo")


def test_an_interrupted_fit_writes_nothing(fitted, reference, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("stgp._core.models.split.stepper.SplitStepper.run_epoch", interrupt)
    threads = torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        quick(fitted, rng=5, copy=False)
    assert_same_fit(fitted, reference)
    assert torch.get_num_threads() == threads


def test_a_result_larger_than_memory_is_refused(fitted):
    with pytest.raises(ValueError, match=r"GiB.*fewer samples"):
        stgp.tl.sample_mogp(fitted, n_samples=10**12)


def test_the_matrix_is_never_dense_whole(monkeypatch):
    from stgp._core.observations import Observations

    heights, dense = [], Observations.dense
    monkeypatch.setattr(Observations, "dense", lambda self, spots: heights.append(len(spots)) or dense(self, spots))
    quick(slide(2000, 600), max_epochs=1)
    assert 0 < max(heights) <= 500
