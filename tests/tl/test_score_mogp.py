import numpy as np
import pytest
from scipy import stats

from stgp.tl import score_mogp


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
