import pytest
import torch

from stgp._core.gp.network import LipschitzNetwork


def large_network(bound):
    torch.manual_seed(0)
    network = LipschitzNetwork(4, 3, bound).double().requires_grad_(False)
    network.weight_lww.normal_(0, 2)
    network.bias_lw.normal_(0, 0.1)
    return network


def stretches(network):
    """The least and the greatest factor by which distances change, between near points and far ones."""
    scale = torch.logspace(-3, 0.5, 4000, dtype=torch.float64)[:, None]
    a, b = torch.randn(2, 4000, 4, dtype=torch.float64) * scale
    return ((network(a) - network(b)).norm(dim=1) / (a - b).norm(dim=1)).aminmax()


@pytest.mark.parametrize("bound", [0.005, 0.3, 0.9])
def test_the_lipschitz_bound_holds_both_ways(bound):
    least, greatest = stretches(large_network(bound).eval())
    assert (1 - bound) ** 3 <= least < 1 < greatest <= (1 + bound) ** 3


def test_the_same_weights_break_it_without_a_bound():
    assert stretches(large_network(None).eval()).max > 1.9**3


def test_power_iteration_reaches_the_exact_norm():
    network = large_network(0.3)
    for _ in range(30):
        tracked = network.bounded_weights()
    torch.testing.assert_close(tracked, network.eval().bounded_weights())
    torch.testing.assert_close(torch.linalg.matrix_norm(tracked, ord=2), torch.full((3,), 0.3, dtype=torch.float64))


def test_weights_within_the_bound_are_left_alone():
    network = large_network(100.0)
    torch.testing.assert_close(network.bounded_weights(), network.weight_lww)


def test_no_blocks_is_the_identity():
    points = torch.randn(5, 3)
    assert torch.equal(LipschitzNetwork(3, 0, 0.5)(points), points)
