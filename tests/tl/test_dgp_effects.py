import numpy as np
import pytest
from dgp_cases import (
    fitted_tissue,
)

import stgp


@pytest.fixture
def fitted():
    return fitted_tissue()


def test_effects_find_the_real_covariates_and_not_the_decoy(fitted):
    table = stgp.tl.dgp_effects(fitted)
    assert list(table.index) == ["real", "kind", "decoy"]
    variance = (fitted.obs["y"] / 100).var()
    true_shares = [np.tanh((fitted.obs["real"] - 50) / 5).var() / variance, 0.16 / variance, 0]
    np.testing.assert_allclose(table["importance"], true_shares, rtol=0.2, atol=0.01)
    real, kind = table.loc["real"], table.loc["kind"]
    assert np.std(real["dependence"] - 100 * np.tanh((real["grid"] - 50) / 5)) < 8
    assert ((real["lower"] < real["dependence"]) & (real["dependence"] < real["upper"])).all()
    assert list(kind["grid"]) == ["a/b", "é"]
    assert np.diff(kind["dependence"]) == pytest.approx(80, abs=15)
    assert np.ptp(table.loc["decoy", "dependence"]) < 20
    place = stgp.tl.dgp_effects(fitted, position=True).loc["spatial", "importance"]
    assert place == pytest.approx(np.sin(fitted.obsm["spatial"][:, 0] / 200).var() / variance, rel=0.2)
