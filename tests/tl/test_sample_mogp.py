import numpy as np
import pytest

import stgp
from stgp.tl import predict_mogp, sample_mogp


def test_many_samples_are_drawn_in_batches(fitted, monkeypatch):
    from stgp._core.models.split.sampling import SplitSampler

    sizes, draw = [], SplitSampler.__call__
    monkeypatch.setattr("stgp._fitted.mogp.predictive._SAMPLING_ENTRIES", 120 * 4 * 50)
    monkeypatch.setattr(SplitSampler, "__call__", lambda sampler, n: sizes.append(n) or draw(sampler, n))
    samples = sample_mogp(fitted, genes=["gene_0"], n_samples=420)
    assert sizes == [50] * 8 + [20]
    assert samples[-20:].mean() == pytest.approx(predict_mogp(fitted, genes=["gene_0"]).X.mean(), rel=0.1)


def test_a_result_larger_than_memory_is_refused(fitted):
    with pytest.raises(ValueError, match=r"GiB.*fewer samples"):
        stgp.tl.sample_mogp(fitted, n_samples=10**12)


@pytest.mark.parametrize("copied", [0.002, 0.6, 0.98])
def test_samples_have_the_predicted_mean(tissue, copied):
    fitted, places = tissue[0].copy(), tissue[2][::15]
    fitted.uns["mogp"]["posterior"]["new_places"] |= {"anywhere_weight": 0.22, "copy_probability": copied}
    for at in (places, None):
        part, genes = fitted[:5], list(fitted.var_names[:10])
        samples = sample_mogp(part, at, genes=genes, n_samples=6000)
        assert samples.shape == (6000, 5, 10) and (samples == samples.round()).all()
        error = samples.mean(0) - predict_mogp(part, at, genes=genes).X
        assert (np.abs(error) < 5 * samples.std(0) / 6000**0.5 + 0.01 * samples.mean(0)).all()
