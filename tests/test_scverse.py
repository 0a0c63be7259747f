"""The results go into scanpy and squidpy as they are."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from mogp_cases import full
from sklearn.metrics import homogeneity_score, silhouette_score

import stgp


@pytest.fixture(scope="module")
def adata():
    adata = full(stgp.datasets.simulate(400, 60, depth=600))
    stgp.tl.domains(adata, 5)
    stgp.tl.gene_modules(adata, 4)
    stgp.tl.spatial_genes(adata)
    return adata


@pytest.mark.slow  # UMAP compiles for a minute
def test_neighbors_leiden_and_umap(adata):
    adata = adata[::2].copy()
    sc.pp.neighbors(adata, 10, use_rep="X_mogp")
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    sc.tl.umap(adata, maxiter=40)
    assert homogeneity_score(adata.obs["domain"], adata.obs["leiden"]) > 0.9
    assert silhouette_score(adata.obsm["X_umap"], adata.obs["domain"]) > 0.5


def test_spatial_scatter_also_after_another_number_of_domains(adata, sq):
    adata = adata.copy()
    for n_domains in (5, 3, 6):
        stgp.tl.domains(adata, n_domains)
        axes = sq.pl.spatial_scatter(adata, color=["mogp_domain", "mogp_domain_confidence"], shape=None, return_ax=True)
        assert len(np.unique(axes[0].collections[0].get_facecolors(), axis=0)) == n_domains
        np.testing.assert_allclose(
            np.sort(axes[1].collections[0].get_array()), np.sort(adata.obs["mogp_domain_confidence"])
        )
        plt.close("all")


def test_nhood_enrichment(adata, sq):
    (getattr(sq.gr, "spatial_neighbors_knn", None) or sq.gr.spatial_neighbors)(adata)  # by squidpy's version
    sq.gr.nhood_enrichment(adata, "mogp_domain", n_perms=50, seed=0, show_progress_bar=False)
    assert (np.diag(adata.uns["mogp_domain_nhood_enrichment"]["zscore"]) > 5).all()
