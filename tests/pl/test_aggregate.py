import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

import stgp


def test_points_and_bars_are_the_result_in_scanpys_colours(reference):
    fitted = reference[reference.obs["domain"] != "layer 2"].copy()
    fitted.obs["domain"] = fitted.obs["domain"].cat.set_categories(reference.obs["domain"].cat.categories)
    fitted.uns["domain_colors"] = ["#110000", "#220000", "#330000", "#440000", "#550000"]
    means = stgp.tl.aggregate(fitted, "domain")
    bars, points = stgp.pl.aggregate(means, ["gene_3", "gene_1"])[1].collections
    np.testing.assert_allclose(points.get_offsets(), np.column_stack([range(4), means[:, "gene_1"].X]))
    bounds = np.column_stack([means[:, "gene_1"].layers[side] for side in ("lower", "upper")])
    np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], bounds)
    assert [to_hex(colour) for colour in points.get_facecolors()] == ["#110000", "#330000", "#440000", "#550000"]
    plt.close("all")


def test_a_second_column_is_told_apart_by_colour(reference):
    fitted = reference.copy()
    fitted.obs["side"] = np.tile(["$left$", "right"], 60)
    ax = stgp.pl.aggregate(stgp.tl.aggregate(fitted, ["side", "domain"]), "gene_0")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$left\$", "right"]
    assert len(ax.get_xticks()) == 5 and len(np.unique(ax.collections[1].get_offsets()[:, 0])) == 10
    plt.close("all")


def test_the_fitted_object_is_refused(reference):
    with pytest.raises(ValueError, match=r"what stgp\.tl\.aggregate returns"):
        stgp.pl.aggregate(reference, "gene_0")
