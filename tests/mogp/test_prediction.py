import numpy as np
import pytest
import scipy.sparse as sp
from mogp_cases import full, log_error, quick, slide
from scipy import stats

import stgp
from stgp.tl import denoise, predict_mogp, sample_mogp, score_mogp


@pytest.fixture(scope="module")
def tissue():
    """The fitted spots, new spots and a hole of a default simulated slide."""
    adata = stgp.datasets.simulate(1500, 80)
    distance = np.linalg.norm(adata.obsm["spatial"] - np.quantile(adata.obsm["spatial"], 0.4, axis=0), axis=1)
    hole = distance < np.quantile(distance, 0.05)
    new = (np.random.default_rng(0).random(1500) < 0.1) & ~hole
    return full(adata[~hole & ~new], size_factor="true_size_factor"), adata[new].copy(), adata[hole].copy()


def test_intervals_cover_the_truth_and_widen_away_from_the_data(tissue):
    sds = []
    for part in tissue:
        predicted, truth = predict_mogp(tissue[0], None if part is tissue[0] else part), part.layers["true_mean"]
        assert 0.85 <= ((predicted.layers["lower"] <= truth) & (truth <= predicted.layers["upper"])).mean() <= 0.96
        sds.append(predicted.layers["sd"].mean())
    assert sds[1] > 1.05 * sds[0] and sds[2] > 1.05 * sds[1]
    assert tissue[0].uns["mogp"]["history"]["converged"]


def test_predictions_beat_the_counts_and_the_mean(tissue):
    fitted, new, _ = tissue
    assert log_error(predict_mogp(fitted).X, fitted.layers["true_mean"]) < 0.3 * log_error(
        fitted.X.toarray() + 0.5, fitted.layers["true_mean"]
    )
    mean = np.broadcast_to(fitted.X.toarray().mean(0), new.shape)
    assert log_error(predict_mogp(fitted, new).X, new.layers["true_mean"]) < 0.5 * log_error(
        mean, new.layers["true_mean"]
    )


def test_scores_match_the_generating_distribution(tissue):
    fitted, new, _ = tissue
    scores = score_mogp(fitted, new)
    best = stats.nbinom.logpmf(new.X.toarray(), 10, 10 / (10 + new.layers["true_mean"])).mean()
    assert best - 0.06 < scores["log_likelihood"].mean() < best
    assert scores["coverage"].mean() == pytest.approx(0.9, abs=0.02)
    assert score_mogp(fitted, new, level=0.5)["coverage"].mean() == pytest.approx(0.5, abs=0.03)
    some = score_mogp(fitted, new[:, ::-2])
    assert some.index.equals(fitted.var_names[1::2])
    np.testing.assert_allclose(some["log_likelihood"], scores["log_likelihood"][some.index], atol=0.05)


@pytest.mark.parametrize("copied", [0.002, 0.6, 0.98])
def test_samples_have_the_predicted_mean(tissue, copied):
    fitted, places = tissue[0].copy(), tissue[2][::15]
    fitted.uns["mogp"]["posterior"]["new_places"] |= {"anywhere_weight": 0.22, "copy_probability": copied}
    for at in (places, None):
        part, genes = fitted[:5], list(fitted.var_names[:10])
        samples = sample_mogp(part, at, genes=genes, n_samples=6000)
        assert samples.shape == (6000, 5, 10) and (samples == samples.round()).all()
        error = samples.mean(0) - predict_mogp(part, at, genes=genes).X
        assert (np.abs(error) < 5 * samples.std(0) / 6000**0.5 + 0.01 * samples.mean(0)).all()


def test_new_spots_lend_only_their_size_factors(fitted):
    new = slide(rng=1)[:20].copy()
    at_median, depth = predict_mogp(fitted, new.obsm["spatial"]).X, np.asarray(new.X.sum(1))
    np.testing.assert_allclose(predict_mogp(fitted, new, size_factor="median").X, at_median, rtol=1e-5)
    np.testing.assert_allclose(
        predict_mogp(fitted, new, size_factor=1).X * depth, predict_mogp(fitted, new).X, rtol=1e-5
    )
    permuted = new.copy()
    permuted.X = new.X[:, ::-1]
    np.testing.assert_allclose(predict_mogp(fitted, permuted).X, predict_mogp(fitted, new).X, rtol=1e-5)
    ratio = predict_mogp(fitted, new[:, :9]).X / predict_mogp(fitted, new).X
    assert np.median(ratio) == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(predict_mogp(fitted, new.obsm["spatial"][7]).X, at_median[7:8], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": np.zeros((4, 3))}, "2 coordinates"),
        ({"at": [[0, np.nan]]}, "NaN"),
        ({"at": [[0, 0]], "library": "a"}, "no library_key"),
        ({"level": 90}, "between 0 and 1"),
        ({"size_factor": 0}, "positive number"),
    ],
)
def test_bad_requests_are_refused(fitted, options, message):
    with pytest.raises(ValueError, match=message):
        predict_mogp(fitted, **options)


def test_denoise_lies_between_the_prediction_and_the_count(tissue):
    fitted = tissue[0].copy()
    denoise(fitted)
    counts, predicted, denoised = fitted.X.toarray(), predict_mogp(fitted).X, fitted.layers["mogp_denoised"]
    apart = (np.abs(counts - predicted) > 2) & (counts > 0)
    assert ((denoised - predicted) * (counts - denoised) > 0)[apart].mean() > 0.999
    denoise(fitted, size_factor=1000)
    size = fitted.obs[["true_size_factor"]].to_numpy()
    np.testing.assert_allclose(fitted.layers["mogp_denoised"], denoised * 1000 / size, rtol=1e-4)


@pytest.mark.parametrize("genes", [["gene_4"], ["gene_9", "gene_4"]])
def test_genes_not_denoised_keep_their_counts(fitted, genes):
    denoise(fitted)
    every = fitted.layers["mogp_denoised"]
    denoise(fitted, genes=genes)
    layer, done = fitted.layers["mogp_denoised"], fitted.var["mogp_denoised"].to_numpy()
    assert sp.issparse(layer) == (len(genes) == 1) and set(fitted.var_names[done]) == set(genes)
    np.testing.assert_allclose(sp.csr_array(layer).toarray(), np.where(done, every, fitted.X.toarray()), rtol=1e-5)


def test_dispersion_and_zero_inflation_are_recovered():
    adata = stgp.datasets.simulate(1000, 30, depth=900)
    adata.X = adata.X.toarray() * (np.random.default_rng(0).random(adata.shape) > 0.3 * (np.arange(30) % 2))
    adata = full(adata, size_factor="true_size_factor")
    gate = adata.var["mogp_zero_inflation"]
    assert gate[::2].median() < 0.01 and gate[1::2].median() == pytest.approx(0.3, abs=0.03)
    assert adata.var["mogp_dispersion"].median() == pytest.approx(0.1, abs=0.03)
    np.testing.assert_allclose(predict_mogp(adata).X.sum(0), adata.X.sum(0), rtol=0.08)


def test_gaussian_values_in_any_unit():
    adata = slide(400, 10)
    truth = 50 + 10 * np.log(adata.layers["true_mean"] / adata.obs[["true_size_factor"]].to_numpy())
    adata.X = truth + 2 * np.random.default_rng(0).standard_normal(truth.shape)
    new = np.arange(400) % 5 == 0
    fitted = full(adata[~new], likelihood="gaussian")
    predicted = predict_mogp(fitted)
    assert np.std(predicted.X - truth[~new]) < 1.3
    assert predicted.var["noise_sd"].median() == pytest.approx(2, rel=0.2)
    assert score_mogp(fitted, adata[new])["coverage"].mean() == pytest.approx(0.9, abs=0.05)
    assert sample_mogp(fitted, n_samples=20).mean() == pytest.approx(truth.mean(), abs=0.3)
    with pytest.raises(ValueError, match="no size factors"):
        quick(adata, likelihood="gaussian", size_factor="true_size_factor")


def test_far_from_the_tissue_the_sd_is_the_spread_over_the_slide(tissue):
    fitted = tissue[0]
    far, spread = predict_mogp(fitted, [[1e7, 1e7]]), np.log(predict_mogp(fitted, size_factor="median").X).std(0)
    assert (far.layers["sd"][0] > 0.9 * spread).all()
