import pytest
import split_cases as cases
import torch
from torch.testing import assert_close

from stgp._core.likelihoods.genewise import LIKELIHOODS
from stgp._core.runtime import isolated
from stgp._core.train import Schedule, train


@pytest.mark.parametrize("n_blocks", [1, 2, 7])
def test_block_losses_average_to_the_elbo_written_out_in_full(n_blocks):
    stepper = cases.stepper()
    stepper.model.eval()
    stepper.prior.refresh()
    stepper.blocks.split(n_blocks)
    loss, gradients = cases.loss_and_gradients(stepper)

    model, blocks, genes = stepper.model, stepper.blocks, stepper.model.genes
    model.zero_grad()
    loc, log_sd = blocks.loc_nj.clone().requires_grad_(), blocks.log_sd_nj.clone().requires_grad_()
    noise_pj, noise_nj = cases.fixed_noise()
    f = (loc + log_sd.exp() * noise_nj) @ genes(genes.loc_pj + genes.log_sd_pj.exp() * noise_pj).T
    data, order = blocks.data, blocks.order_n
    y, observed = data.dense(order)
    eta = f + data.offset_n[order, None] + model.likelihood.baseline(data.design_nc[order])
    expected = (
        -(model.likelihood(eta).log_prob(y) * observed).sum()
        + stepper.prior.kl(torch.arange(cases.N_SPOTS), loc, log_sd).sum()
        + torch.distributions.kl_divergence(genes.posterior(), genes.prior()).sum()
        - genes.log_hyperprior()
        + 0.5 * model.likelihood.effects_pc.square().sum()
    )
    expected.backward()
    assert_close(loss, expected.detach(), rtol=1e-5, atol=0)
    for name, gradient in {"loc": loc.grad, "log_sd": log_sd.grad, "genes.loc_pj": genes.loc_pj.grad}.items():
        assert_close(gradients[name], gradient, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", LIKELIHOODS)
def test_an_epoch_on_the_meta_device_mixes_no_devices_and_reads_nothing_back(family):
    stepper = cases.moved(cases.stepper(family), torch.device("meta"))
    with isolated():
        assert stepper.run_epoch(1.0).device.type == "meta"


def test_out_of_memory_halves_the_blocks_and_training_goes_on(monkeypatch):
    stepper = cases.stepper()
    step = stepper._step

    def needs_small_blocks(block, *conditional):
        if len(block.loc_bj) > 30:
            raise torch.OutOfMemoryError
        return step(block, *conditional)

    monkeypatch.setattr(stepper, "_step", needs_small_blocks)
    before = stepper.blocks.loc_nj.clone()
    history = train(stepper, Schedule(5, 0, 10))
    assert len(stepper.blocks.spans) == 4
    assert history.loss[-1] < history.loss[0]
    assert (stepper.blocks.loc_nj != before).all()


@pytest.mark.parametrize("fails", [False, True])
def test_replayed_steps_train_as_plain_ones_do(fails, monkeypatch, recwarn):
    """Like a CUDA graph, the stand-in takes no arguments and returns the same tensor every time."""

    def record(step):
        if fails:
            raise RuntimeError("not capturable")
        output = torch.zeros((), dtype=torch.float64)
        return lambda: output.copy_(step())

    monkeypatch.setattr("stgp._core.graphs.record", record)
    results = []
    for launch_bound in (False, True):
        stepper = cases.stepper()
        stepper.blocks.launch_bound = launch_bound
        results.append((torch.stack([stepper.run_epoch(1.0) for _ in range(6)]).float(), stepper.blocks.loc_nj))
    assert_close(*results)
    assert [graph.replay is None for graph in stepper._graphs.values()] == [fails, fails]
    assert any("not capturable" in str(w.message) for w in recwarn) == fails
