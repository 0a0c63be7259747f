import numpy as np
import pytest
from mogp_cases import full, log_error, quick, slide

import stgp
from stgp.tl import predict_mogp


def test_added_genes_are_nearly_as_good_and_leave_the_rest_alone():
    adata = slide(500, 60)
    first = np.arange(60) % 2 == 0
    half = full(adata, genes=first)
    before = predict_mogp(half).X
    with pytest.raises(KeyError, match="add_genes"):
        predict_mogp(half, genes=["gene_1"])
    with pytest.raises(ValueError, match="before subsetting"):
        stgp.tl.add_genes(half[:100].copy())
    grown = half[::-1, ::-1].copy()
    stgp.tl.add_genes(grown, progress=False)
    assert grown.var["mogp_fitted"].all() and np.isfinite(grown.varm["mogp_latent"]).all()
    assert half.var["mogp_fitted"].sum() == len(half.uns["mogp"]["outputs"]["gene"]) == 30
    after, truth = predict_mogp(grown).X[::-1, ::-1], adata.layers["true_mean"]
    np.testing.assert_allclose(after[:, first], before, rtol=1e-4)
    assert log_error(after, truth) < 1.4 * log_error(predict_mogp(full(adata)).X, truth)


@pytest.mark.parametrize("likelihood", ["nb", "gaussian"])
def test_genes_can_be_added_to_the_joint_form(adata, likelihood):
    adata = quick(adata, genes=np.arange(12) < 8, embedding="joint", likelihood=likelihood, max_epochs=2)
    before = predict_mogp(adata).X
    stgp.tl.add_genes(adata, ["gene_10"], progress=False)
    after = predict_mogp(adata).X
    np.testing.assert_allclose(after[:, :8], before, rtol=1e-4)
    assert after[:, 8].sum() == pytest.approx(adata.X[:, 10].sum(), rel=0.2)
