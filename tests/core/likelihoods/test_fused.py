import pytest
import split_cases as cases
import torch
from torch.testing import assert_close

from stgp._core.likelihoods.fused_device import CompiledOrPlain, device_kernel, entry_terms

COUNTS = ("zinb", "nb", "poisson")


def assert_same(found, expected):
    assert_close(found[0], expected[0], rtol=1e-5, atol=0)
    assert found[1].keys() == expected[1].keys()
    for name, gradient in expected[1].items():
        assert_close(found[1][name], gradient, rtol=1e-3, atol=2e-5 * float(gradient.abs().max()) + 1e-4, msg=name)


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("family", COUNTS)
def test_tuned_cpu_path_equals_plain_pyro(family, n_threads):
    tuned, plain = cases.stepper(family, n_threads), cases.stepper(family)
    assert tuned.blocks.stored[0].kernel is not None and plain.blocks.stored[0].kernel is None
    assert_same(cases.loss_and_gradients(tuned), cases.loss_and_gradients(plain))


@pytest.mark.parametrize("family", COUNTS)
def test_the_gpu_kernel_run_on_the_cpu_equals_plain_pyro(family):
    fused = cases.stepper(family)
    for block in fused.blocks.stored:
        block.kernel = device_kernel(block.data, block.rows_b)
    assert_same(cases.loss_and_gradients(fused), cases.loss_and_gradients(cases.stepper(family)))


def test_a_failed_compilation_falls_back_with_one_warning(monkeypatch):
    def broken(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: broken)
    args = "nb", torch.randn(4, 3), torch.ones(4, 3), torch.ones(4, 3, dtype=torch.bool), torch.ones(3), torch.ones(3)
    function = CompiledOrPlain(entry_terms)
    with pytest.warns(UserWarning, match="no compiler") as caught:
        results = function(*args), function(*args)
    assert len(caught) == 1
    assert_close(results, (entry_terms(*args),) * 2)
