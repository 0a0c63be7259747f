import torch
from torch.testing import assert_close

from stgp._core.gp.neighbours import SpotFinder, earlier_by_brute_force, earlier_neighbours


def test_tree_search_equals_brute_force():
    torch.manual_seed(0)
    position = torch.randn(1500, 3)
    position[700:900] = 0.01 * position[700:900] + 5  # a late, tight cluster: its first guess is all later spots
    assert torch.equal(earlier_neighbours(position, torch.zeros(1500).long(), 16), earlier_by_brute_force(position, 16))


def test_nearest_spots_are_on_the_same_slide():
    position, library = torch.tensor([[0.0], [1.0], [2.0], [3.0]]), torch.tensor([0, 1, 0, 1])
    index, distance = SpotFinder(position, library).nearest(torch.tensor([[2.1], [2.1]]), torch.tensor([0, 1]), 3)
    assert index.tolist() == [[2, 0, -1], [3, 1, -1]]
    assert_close(distance[1], torch.tensor([0.9, 1.1, torch.inf]))
