import numpy as np
import pytest
from sklearn.metrics import silhouette_score

from stgp._core.analysis.modules import silhouette


def test_the_silhouette_is_scikit_learns():
    random = np.random.default_rng(0)
    module_p = np.append(random.integers(3, size=59), 3)
    direction_pj = np.eye(4)[module_p] + random.normal(0, 0.5, (60, 4))
    direction_pj /= np.linalg.norm(direction_pj, axis=1, keepdims=True)
    expected = silhouette_score(direction_pj, module_p, metric="cosine")
    assert silhouette(direction_pj, np.ones(60), module_p) == pytest.approx(expected)
