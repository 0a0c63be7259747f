import numpy as np
import pytest
from anndata import AnnData

import stgp


@pytest.fixture
def counts():
    return AnnData(np.random.default_rng(0).poisson(3, (2000, 10)))


def test_the_parts_add_up_and_are_independent(counts):
    again = counts.copy()
    for adata in counts, again:
        stgp.tl.split_counts(adata, fraction=0.25)
    train, test = (counts.layers[name].toarray() for name in ("train", "test"))
    assert (train + test == counts.X).all() and (again.layers["train"].toarray() == train).all()
    assert train.mean() == pytest.approx(0.75, abs=0.03)
    assert abs(np.corrcoef(train.ravel(), test.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fraction": 1}, "fraction"),
        ({"layer": "scaled"}, "raw counts"),
        ({"layers_added": ("new", "scaled")}, "exists"),
        ({"layers_added": ("a", "a")}, "two different"),
    ],
)
def test_bad_arguments_write_nothing(counts, options, words):
    counts.layers["scaled"] = counts.X / 2
    with pytest.raises(ValueError, match=words):
        stgp.tl.split_counts(counts, **options)
    assert [name for name in counts.layers if name] == ["scaled"]
