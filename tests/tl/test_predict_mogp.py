import numpy as np
import pytest
from mogp_cases import full, log_error, slide

import stgp
from stgp.tl import predict_mogp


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


def test_far_from_the_tissue_the_sd_is_the_spread_over_the_slide(tissue):
    fitted = tissue[0]
    far, spread = predict_mogp(fitted, [[1e7, 1e7]]), np.log(predict_mogp(fitted, size_factor="median").X).std(0)
    assert (far.layers["sd"][0] > 0.9 * spread).all()


def test_intervals_of_the_absolute_mean_allow_for_the_noise_in_each_total():
    adata = stgp.datasets.simulate(900, 60, depth=60)
    new = np.arange(900) % 9 == 0
    fitted = full(adata[~new])
    for at, truth in ((None, fitted.layers["true_mean"]), (adata[new], adata[new].layers["true_mean"])):
        bounds = predict_mogp(fitted, at).layers
        assert 0.86 <= ((bounds["lower"] <= truth) & (truth <= bounds["upper"])).mean() <= 0.95
    own, given = predict_mogp(fitted).layers, predict_mogp(fitted, size_factor="median").layers
    np.testing.assert_allclose(np.log(given["upper"] / given["lower"]), 2 * 1.64485 * own["sd"], rtol=1e-3)
    drawn = stgp.tl.sample_mogp(fitted[:100], noise=False)
    assert ((own["lower"][:100] <= drawn) & (drawn <= own["upper"][:100])).mean() == pytest.approx(0.9, abs=0.02)
