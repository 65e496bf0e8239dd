"""ICAR priors on maps whose areas are numbered in no spatial order."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from densities import assert_same_density
from reference import assert_moments, sample_on_threads
from scipy import linalg, sparse

from pymc_pg.frontend.assignment import assign_variables


def build_adjacency(*sides):
    """Return a map with a square island for each of `sides`, whose areas are shuffled."""
    paths = [sparse.diags_array([np.ones(side - 1)] * 2, offsets=[1, -1], shape=(side, side)) for side in sides]
    adjacency = linalg.block_diag(*(sparse.kronsum(path, path).toarray() for path in paths)).astype(int)
    order = np.random.default_rng(0).permutation(len(adjacency))
    return adjacency[np.ix_(order, order)]


def test_the_factor_stays_sparse():
    adjacency = build_adjacency(28, 4)
    with pm.Model() as model:
        field = pm.ICAR("u", W=adjacency, sigma=pm.HalfNormal("s"))
        pm.Poisson("y", pt.exp(pm.Normal("a") + field), observed=np.arange(len(adjacency)) % 4)
    assignment = assign_variables(model)
    (block,) = assignment.plan.blocks
    assert len(block.ordering.indices) + block.ordering.trailing_count * block.size < 30 * block.size
    assert_same_density(assignment.lowered)


def test_islands_have_their_closed_form_posterior():
    adjacency = build_adjacency(6, 3, 2)
    size = len(adjacency)
    outcomes = np.random.default_rng(1).normal(0.5, 1.5, size)
    with pm.Model() as model:
        pm.Normal("y", pm.ICAR("u", W=adjacency, sigma=0.7, zero_sum_stdev=0.02), 1.3, observed=outcomes)
    prior_precision = (np.diag(adjacency.sum(axis=1)) - adjacency) / 0.7**2 + 1 / (0.02 * size) ** 2
    covariance = np.linalg.inv(prior_precision + np.eye(size) / 1.3**2)
    draws = sample_on_threads(model).posterior["u"].to_numpy()
    for weights in (*np.eye(size)[::12], np.ones(size)):
        mean = weights @ covariance @ outcomes / 1.3**2
        assert_moments(draws @ weights, mean, np.sqrt(weights @ covariance @ weights))
