import copy
from pathlib import Path

import anndata as ad
import numpy as np
import pytest

import stgp
from stgp._data.migrations.dgp import to_format_2

FIXTURES = Path(__file__).parents[2] / "fixtures"


def paths(record):
    for name, entry in record.items():
        yield from ((name, *path) for path in (paths(entry) if isinstance(entry, dict) else [()]))


@pytest.fixture
def adata():
    return ad.read_h5ad(FIXTURES / "dgp_v1.h5ad")


@pytest.mark.parametrize("key", ["dgp", "side"])
def test_the_migration_gives_the_tensors_of_format_2_and_leaves_its_input_alone(key, adata):
    before, current = copy.deepcopy(adata.uns[key]), ad.read_h5ad(FIXTURES / "dgp_v2.h5ad").uns[key]
    migrated = to_format_2(adata.uns[key])
    for part in ("architecture", "posterior"):
        assert set(paths(migrated[part])) == set(paths(current[part]))
    np.testing.assert_equal(adata.uns[key], before)


@pytest.mark.parametrize("key", ["dgp", "side"])
def test_a_fit_that_lacks_any_entry_is_refused_or_predicts_the_same(key, adata):
    whole, wanted, n_refused = adata.uns[key], stgp.tl.predict_dgp(adata, key=key), 0
    for *folders, name in set(paths(whole)) - {("model",), ("format_version",)}:
        adata.uns[key] = folder = copy.deepcopy(whole)
        for step in folders:
            folder = folder[step]
        del folder[name]
        try:
            found = stgp.tl.predict_dgp(adata, key=key)
        except ValueError as error:
            assert "Fit again" in str(error), (folders, name)
            n_refused += 1
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=f"{folders} {name}")
    assert n_refused > len(whole["state"])


def test_entries_that_a_merge_took_from_another_fit_are_not_used(adata):
    wanted, side, other = stgp.tl.predict_dgp(adata, key="side"), adata.uns["side"], adata.uns["dgp"]
    side["state"] = other["state"] | side["state"]
    side["design"]["depth"] |= {"column": "area", "genes": adata.var_names[:1], "shares": np.ones(1)}
    side["design"]["covariates"] = other["design"]["covariates"]
    np.testing.assert_array_equal(stgp.tl.predict_dgp(adata, key="side"), wanted)
    side["params"]["covariates"] = other["params"]["covariates"]
    with pytest.raises(ValueError, match="Fit again"):
        stgp.tl.predict_dgp(adata, key="side")
