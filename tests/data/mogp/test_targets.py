import anndata as ad
import numpy as np
import pytest
from mogp_cases import quick

import stgp


@pytest.mark.parametrize("likelihood", ["zinb", "gaussian"])
@pytest.mark.parametrize("lacks", ["values", "measured"])
def test_new_spots_without_the_fitted_layers_are_refused(adata, likelihood, lacks):
    adata.layers["values"], adata.layers["measured"] = adata.X, np.random.default_rng(0).random(adata.shape) > 0.1
    adata.X = adata.X * 7
    fitted = quick(adata, layer="values", observed="measured", likelihood=likelihood, max_epochs=1)
    test = adata[:30].copy()
    del test.layers[lacks]
    for tool in (stgp.tl.score_mogp, stgp.pl.calibration, *[stgp.tl.predict_mogp] * (likelihood == "zinb")):
        with pytest.raises(KeyError, match=f"{lacks}.*lacks"):
            tool(fitted, test)
    bare = ad.AnnData(obs=test.obs, obsm={"spatial": test.obsm["spatial"]})
    np.testing.assert_array_equal(
        stgp.tl.predict_mogp(fitted, bare).X, stgp.tl.predict_mogp(fitted, test, size_factor="median").X
    )
