"""The search for the local modes of the coefficients, against modes and masses from quadrature."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytest
from reference import log_binomial
from scipy import stats
from scipy.special import expit

from pymc_pg.frontend.analysis import lower_model
from pymc_pg.latent.modes import find_conditional_modes
from pymc_pg.latent.partition import partition_coefficients
from pymc_pg.likelihoods.student import Student
from pymc_pg.rows.row_pass import RowPass


def find_modes(model, transform_latent=lambda latent: latent):
    """Return the coefficients at each mode, and the modes' masses."""
    lowered = lower_model(model)
    latent = transform_latent(lowered.latent)
    modes = find_conditional_modes(
        latent, partition_coefficients(latent, np.arange(latent.size)), lowered.build_position(model.initial_point())
    )
    return np.array([lowered.build_point(mode.position)["b"] for mode in modes]), np.exp(
        [mode.log_mass for mode in modes]
    )


def build_conflict_model(successes, trials, nu=7, scale=0.01):
    with pm.Model() as model:
        b = pm.StudentT("b", nu, mu=0, sigma=scale, shape=np.shape(successes))
        pm.Binomial("y", n=trials, logit_p=b, observed=successes)
    return model


def compute_tail_mass(successes, trials, nu=7, scale=0.01):
    grid = np.linspace(-1, 15, 400_001)
    weights = np.exp(stats.t.logpdf(grid, nu, 0, scale) + log_binomial(successes, trials, grid))
    return weights[grid > 0.2].sum() / weights.sum()


def test_log_concave_model_has_one_mode():
    with pm.Model() as model:
        pm.Binomial("y", n=1000, logit_p=pm.Normal("b", 1, 3), observed=200)
    locations, masses = find_modes(model)
    assert masses.tolist() == [1.0]
    assert locations[0] == pytest.approx(-1.384, abs=0.03)


@pytest.mark.parametrize(("trials", "scale"), [(75, 0.01), (200, 1e-6)])
def test_negligible_mode_at_the_start_is_dropped(trials, scale):
    locations, _ = find_modes(build_conflict_model(trials, trials, scale=scale))
    grid = np.linspace(1, 10, 10_001)
    expected = grid[np.argmax(stats.t.logpdf(grid, 7, 0, scale) + log_binomial(trials, trials, grid))]
    assert locations == pytest.approx([expected], abs=0.01)


def test_independent_conflicts_give_every_combination():
    successes, trials = np.array([160, 161, 159]), 218
    locations, masses = find_modes(build_conflict_model(successes, trials))
    tail_masses = np.array([compute_tail_mass(count, trials) for count in successes])
    assert sorted(map(tuple, locations > 0.2)) == list(itertools.product([False, True], repeat=3))
    assert masses == pytest.approx(np.where(locations > 0.2, tail_masses, 1 - tail_masses).prod(axis=1), rel=0.5)


def test_dominant_mode_resolves_each_of_many_conflicts():
    successes = np.resize([152, 175], 24)
    locations, _ = find_modes(build_conflict_model(successes, 218))
    assert ((locations[0] > 0.2) == (successes == 175)).all()


@pytest.mark.parametrize("scales", [[0.05, 0.05], [0.05, 0.06], [0.05, 0.06, 0.055]])
def test_each_collinear_coefficient_can_take_the_effect(scales):
    with pm.Model() as model:
        b = pm.StudentT("b", 3, mu=0, sigma=np.array(scales))
        pm.Binomial("y", n=2000, logit_p=b.sum(), observed=1900)
    locations, masses = find_modes(model)
    expected = np.array(scales) ** 3 / (np.array(scales) ** 3).sum()
    assert masses @ (locations > 2) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("nu", "scales", "design", "successes"),
    [
        ([7, 3], [0.002, 0.002], [[1.0, 1.05], [-0.5, -0.45], [0.3, 0.2], [-1.2, -1.2]], [2, 23, 9, 29]),
        ([1, 7], [0.005, 0.02], [[0.8, 1.2], [-1.0, -1.5], [0.2, 0.6], [-0.9, -1.3]], [23, 6, 19, 7]),
        ([30, 1], [0.03, 0.03], [[1.0, 0.9], [-1.3, -1.1], [0.2, 0.1], [0.6, 0.4]], [6, 26, 13, 9]),
    ],
)
def test_heavier_tail_takes_an_effect_that_the_data_give_to_the_other_coefficient(nu, scales, design, successes):
    design = np.array(design)
    with pm.Model() as model:
        b = pm.StudentT("b", np.array(nu), sigma=np.array(scales))
        pm.Binomial("y", n=30, logit_p=design @ b, observed=successes)
    axes = [scale * np.sinh(np.linspace(-1, 1, 501) * np.arcsinh(20 / scale)) for scale in scales]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    log_density = stats.t.logpdf(grid, nu, 0, scales).sum(axis=-1)
    log_density += log_binomial(np.array(successes), 30, grid @ design.T).sum(axis=-1)
    weights = np.exp(log_density - log_density.max()) * np.outer(*map(np.gradient, axes))
    expected = np.tensordot(weights / weights.sum(), np.abs(grid) > 0.3, 2)
    locations, masses = find_modes(model)
    assert masses @ (np.abs(locations) > 0.3) == pytest.approx(expected, abs=0.1)


def build_cluster_model(centers):
    with pm.Model() as model:
        b = pm.Normal("b", 1, 30)
        pm.Cauchy("z", b, 0.5, observed=np.repeat(centers, 6) + np.resize([-0.1, 0.0, 0.1], 6 * len(centers)))
        pm.Binomial("y", n=10, logit_p=0.001 * b, observed=5)
    return model


def test_each_cluster_of_outcomes_is_a_mode():
    locations, masses = find_modes(build_cluster_model([-8.0, 12.0]))
    assert np.sort(locations) == pytest.approx([-8, 12], abs=0.05)
    assert masses == pytest.approx([0.5, 0.5], abs=0.03)


def test_likelihood_that_cannot_be_widened_gets_dispersed_starts():
    @dataclass(frozen=True)
    class OpaqueStudent(Student):
        def fix_weights(self, weights):
            return self

    def hide_mixture(latent):
        chunks = [
            replace(chunk, likelihood=OpaqueStudent(chunk.likelihood.nu)) if chunk.name == "z" else chunk
            for chunk in latent.row_pass.chunks
        ]
        return replace(latent, row_pass=RowPass(chunks, latent.row_pass.column_count))

    locations, _ = find_modes(build_cluster_model([-1.0, 2.0]), hide_mixture)
    assert np.sort(locations) == pytest.approx([-1, 2], abs=0.15)


def test_weak_heavy_tailed_priors_give_one_mode():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(300, 8))
    with pm.Model() as model:
        b = pm.Cauchy("b", 0, 1.0, shape=8)
        pm.Bernoulli("y", logit_p=design @ b, observed=rng.random(300) < expit(design @ np.linspace(-2, 2, 8)))
    assert find_modes(model)[1].tolist() == [1.0]
