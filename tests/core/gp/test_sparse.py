import numpy as np
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

from stgp._core.gp.kernels import KERNELS
from stgp._core.gp.linalg import cholesky
from stgp._core.gp.sparse import SparseGP

SMOOTHNESS = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}


@pytest.mark.parametrize("kernel", KERNELS)
def test_sparse_equals_exact_when_the_inducing_points_are_the_data(kernel):
    rng = np.random.default_rng(0)
    x, new, y, length, noise = rng.normal(size=(20, 2)), rng.normal(size=(9, 2)), rng.normal(size=20), [0.6, 1.3], 0.1
    base = RBF(length) if kernel == "rbf" else Matern(length, nu=SMOOTHNESS[kernel])
    exact = GaussianProcessRegressor(1.7 * base, alpha=noise, optimizer=None).fit(x, y)
    exact_mean, exact_sd = exact.predict(new, return_std=True)

    gp = SparseGP(torch.tensor(x), kernel).requires_grad_(False)
    gp.log_length_d.copy_(torch.tensor(length).log())
    gp.log_variance.fill_(np.log(1.7))
    fitted, unexplained_at_data = gp.project(torch.tensor(x))
    covariance = torch.linalg.inv(torch.eye(20) + fitted.T @ fitted / noise)
    weights, unexplained = gp.project(torch.tensor(new))

    assert unexplained_at_data.max() < 1e-5
    np.testing.assert_allclose(weights @ covariance @ fitted.T @ torch.tensor(y) / noise, exact_mean, atol=1e-3)
    np.testing.assert_allclose(unexplained + (weights @ covariance * weights).sum(1), exact_sd**2, atol=1e-3)


def test_repeated_inducing_points_change_nothing():
    z, x = torch.randn(2, 6, 2, generator=torch.Generator().manual_seed(0))
    once, twice = SparseGP(z).project(x)[1], SparseGP(torch.cat([z, z])).project(x)[1]
    torch.testing.assert_close(twice, once, atol=1e-3, rtol=0)


def with_least_eigenvalue(value):
    return 50 * torch.tensor([[1, 1 - value], [1 - value, 1]], dtype=torch.float64)


def test_each_matrix_gets_the_least_jitter_that_works():
    matrices = torch.stack([with_least_eigenvalue(value) for value in (0.5, 0, -1e-5, -1e-3)])
    factors = cholesky(matrices)
    jitters = torch.tensor([1e-6, 1e-6, 1e-4, 1e-2], dtype=torch.float64)[:, None, None] * 50 * torch.eye(2)
    torch.testing.assert_close(factors @ factors.mT - matrices, jitters, atol=1e-10, rtol=0)


def test_a_matrix_past_the_ladder_gives_nan_and_spares_its_neighbours():
    factors = cholesky(torch.stack([with_least_eigenvalue(-0.5), with_least_eigenvalue(0.5)]))
    assert factors[0].isnan().all()
    assert factors[1].isfinite().all()


def test_gradients_are_finite_up_the_ladder():
    matrix = with_least_eigenvalue(-1e-3).requires_grad_()
    (gradient,) = torch.autograd.grad(2 * cholesky(matrix).diagonal().log().sum(), matrix)
    torch.testing.assert_close(gradient, torch.linalg.inv(matrix.detach() + 0.5 * torch.eye(2)))
