import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from mogp_cases import quick, slide
from scipy.stats import false_discovery_control

import stgp

COLUMNS = ["mogp_spatial_score", "mogp_spatial_pval", "mogp_spatial_qval"]


def scored(adata, **options):
    """The test reads nothing that training learns, so one epoch on a few genes is enough."""
    fitted = quick(adata, **{"max_epochs": 1, "genes": list(adata.var_names[:8])} | options)
    stgp.tl.spatial_genes(fitted)
    return fitted


def null_slide(log_factor, n_obs=900, n_genes=1500, seed=0):
    """Sparse, overdispersed counts with no pattern but `log_factor(xy, random)`."""
    random = np.random.default_rng(seed)
    xy = random.random((n_obs, 2))
    mean = np.exp(random.normal(-1.5, 1.8, n_genes) + log_factor(xy, random))
    r = np.exp(random.uniform(np.log(0.2), np.log(20), n_genes))
    return ad.AnnData(sp.csr_matrix(random.negative_binomial(r, r / (r + mean)), dtype="f4"), obsm={"spatial": xy})


def assert_calibrated(adata, at_least=0.015):
    p = adata.var["mogp_spatial_pval"].dropna()
    assert at_least < (p < 0.05).mean() < 0.075
    assert (p < 0.001).mean() < 0.005
    assert (adata.var["mogp_spatial_qval"] < 0.05).sum() <= 1


@pytest.fixture(scope="module")
def small():
    return scored(slide(300, 30))


def test_power_and_false_discoveries_on_simulated_tissue():
    var = scored(stgp.datasets.simulate(rng=2)).var
    called = var["mogp_spatial_qval"] < 0.05
    assert var["mogp_fitted"].sum() == 8
    assert called[var["spatial"]].mean() >= 0.9
    # Against total counts alone it would be 19%: other genes' shares fall where spatial genes rise.
    assert (~var["spatial"][called]).mean() <= 0.1
    np.testing.assert_allclose(var["mogp_spatial_qval"], false_discovery_control(var["mogp_spatial_pval"]))


def test_the_score_is_the_spatial_share_of_the_variance():
    random, share_p = np.random.default_rng(0), np.linspace(0, 0.8, 9)
    xy = random.random((4000, 2)) * [2, 1]
    values = np.sqrt(share_p) * np.sign(xy[:, :1] - 1) + np.sqrt(1 - share_p) * random.normal(size=(4000, 9))
    fitted = scored(ad.AnnData(100 + values.astype("f4"), obsm={"spatial": xy}), likelihood="gaussian")
    np.testing.assert_allclose(fitted.var["mogp_spatial_score"], share_p, atol=0.04)


def test_calibrated_when_depth_varies_in_space():
    adata = null_slide(lambda xy, random: 3 * (xy[:, :1] - 0.5) + random.normal(0, 0.4, (len(xy), 1)))
    assert_calibrated(scored(adata))
    assert (scored(adata, size_factor=None).var["mogp_spatial_qval"] < 0.05).mean() > 0.5


def test_covariates_that_vary_in_space_are_taken_out():
    def effects(xy, random):
        return (2 * xy[:, :1] - 1) * random.normal(0, 1, 1500) + (xy[:, 1:] > 0.7) * random.normal(0, 1, 1500)

    adata = null_slide(effects)
    xy = adata.obsm["spatial"]
    adata.obs["dose"], adata.obs["kind"] = xy[:, 0], np.where(xy[:, 1] > 0.7, "a", "b")
    assert_calibrated(scored(adata, covariates=["dose", "kind"]), at_least=0.005)
    assert (scored(adata).var["mogp_spatial_qval"] < 0.05).mean() > 0.3


def test_heavy_tailed_gaussian_values_are_calibrated():
    random = np.random.default_rng(0)
    adata = ad.AnnData(random.standard_t(2, (600, 1500)).astype("f4"), obsm={"spatial": random.random((600, 3))})
    assert_calibrated(scored(adata, likelihood="gaussian"))


def test_slides_share_neither_space_nor_levels():
    adata = null_slide(lambda xy, random: random.normal(0, 1, (3, 1500))[np.arange(len(xy)) % 3])
    adata.obs["slide"] = pd.Categorical(np.arange(adata.n_obs) % 3)
    stacked = scored(adata, library_key="slide")
    assert_calibrated(stacked)
    adata.obsm["spatial"][::3] += 1000
    pd.testing.assert_frame_equal(scored(adata, library_key="slide").var[COLUMNS], stacked.var[COLUMNS])


def test_unobserved_entries_take_no_part():
    adata = null_slide(lambda xy, random: np.zeros((len(xy), 1)), n_obs=400, n_genes=600)
    observed = np.ones(adata.shape, dtype=bool)
    observed[np.ix_(adata.obsm["spatial"][:, 0] < 0.4, np.arange(300))] = False
    observed[:, 300:310] = np.random.default_rng(0).random((400, 10)) < 0.7
    observed[:, -1] = False
    adata.layers["seen"], adata.X = observed, np.where(observed, adata.X.toarray(), 50)
    fitted = scored(adata, observed="seen")
    assert_calibrated(fitted)
    assert fitted.var[COLUMNS].iloc[-1].isna().all()


@pytest.mark.parametrize(
    "options", [{"embedding": "joint", "n_inducing": 8}, {"likelihood": "poisson", "genes": "all"}]
)
def test_what_was_fitted_has_no_say(small, options):
    pd.testing.assert_frame_equal(scored(slide(300, 30), **options).var[COLUMNS], small.var[COLUMNS])


def test_reordering_and_choosing_genes_give_the_same_rows(small):
    random = np.random.default_rng(0)
    shuffled = small[random.permutation(300), random.permutation(30)].copy()
    stgp.tl.spatial_genes(shuffled)
    pd.testing.assert_frame_equal(shuffled.var.loc[small.var_names, COLUMNS], small.var[COLUMNS])
    stgp.tl.spatial_genes(shuffled, genes=["gene_20", "gene_3"])
    found = shuffled.var[COLUMNS[:2]].dropna()
    assert set(found.index) == {"gene_20", "gene_3"}
    pd.testing.assert_frame_equal(found, small.var.loc[found.index, COLUMNS[:2]])


def test_a_subset_of_the_spots_is_tested_on_its_own():
    adata = null_slide(lambda xy, random: 3.0 * (xy[:, :1] > 0.5) * (np.arange(60) < 5) + 1, n_obs=500, n_genes=60)
    fitted = scored(adata, size_factor=None)
    left = fitted[fitted.obsm["spatial"][:, 0] < 0.5]
    stgp.tl.spatial_genes(left)
    assert fitted.var["mogp_spatial_qval"][:5].max() < 1e-4
    assert left.var["mogp_spatial_qval"].min() > 0.05


def test_empty_spots_and_odd_genes():
    adata = slide(200, 10)
    counts = adata.X.toarray()
    counts[:, 0], counts[:, 1], counts[:, 2] = 0, 0, 3
    counts[50, 1], counts[60, 3], counts[:20] = 1, 1e6, 0
    var = scored(ad.AnnData(counts, obsm={"spatial": adata.obsm["spatial"]})).var[COLUMNS]
    assert var.iloc[0].isna().all()
    assert np.isfinite(var.iloc[1:].to_numpy()).all()
    assert var["mogp_spatial_pval"].iloc[1] > 0.5
    # A lone gene is not its own size factor, which would explain all of its pattern.
    with pytest.warns(UserWarning, match="no size factor"):
        alone = scored(adata[:, [4]].copy(), n_latent=1).var
    among_others = scored(adata, size_factor=None).var.iloc[[4]]
    pd.testing.assert_frame_equal(alone[COLUMNS[:2]], among_others[COLUMNS[:2]])


def test_refusals_and_clearing(small):
    adata = small.copy()
    with pytest.raises(KeyError, match="gene_1"):
        stgp.tl.spatial_genes(adata, genes=["gene_1x"])
    with pytest.raises(ValueError, match="at least 8 spots"):
        stgp.tl.spatial_genes(adata[:5].copy())
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    with pytest.raises(ValueError, match="layer='counts'"):
        stgp.tl.spatial_genes(adata)
    stgp.tl.spatial_genes(adata, layer="counts")
    pd.testing.assert_frame_equal(adata.var[COLUMNS], small.var[COLUMNS])
    assert not set(COLUMNS) & set(quick(adata, layer="counts", max_epochs=1).var)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dlpfc_151674", "xenium_breast"])
def test_shuffled_real_slides_are_calibrated(real_data, name):
    adata = ad.read_h5ad(real_data / "slides" / f"{name}.h5ad")
    adata.obsm["spatial"] = np.random.default_rng(0).permutation(adata.obsm["spatial"])
    var = scored(adata).var
    # Real genes are correlated, so the share of small p-values varies more than in the simulations.
    assert 0.01 < (var["mogp_spatial_pval"] < 0.05).mean() <= 0.1
    assert (var["mogp_spatial_qval"] < 0.05).sum() <= 1


def test_the_score_ranks_even_the_strongest_genes():
    adata = stgp.datasets.simulate(600, 20, depth=2000)
    shallow = adata.obsm["spatial"][:, 0] < 600
    adata.obs["depth"], levels = np.where(shallow, 0.2, 1.0), np.array([[20], [60], [200], [2000]])
    adata.X = adata.X.toarray()
    adata.X[:, :4] = np.random.default_rng(0).poisson(levels * shallow + 1).T
    stgp.tl.fit_mogp(adata, size_factor="depth", max_epochs=1, progress=False)
    stgp.tl.spatial_genes(adata)
    score = adata.var["mogp_spatial_score"].to_numpy()[:4]
    assert score[0] > 0.95 and (np.diff(score) > 0).all() and score[-1] < 1
