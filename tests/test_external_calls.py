"""Functions of the hyperparameters that the tape lacks, which compiled code calls in PyTensor."""

import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from densities import assert_same_density, assert_same_gradient
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.raise_op import Assert
from reference import assert_matches_quadrature, assert_moments, log_binomial, sample_by_step, sample_on_threads
from scipy import special, stats

import pymc_pg as pg

ANGLES = np.array([0.3, -1.1, 0.9, 0.1, 2.0, 0.6])


@pytest.fixture(scope="module")
def step():
    """The concentration reaches a likelihood without rows and a predictor, both through a Bessel function."""
    with pm.Model():
        kappa = pm.Gamma("kappa", 3, 1.5)
        pm.VonMises("angle", 0.2, kappa, observed=pm.Data("angles", ANGLES))
        pm.Binomial("y", 20, logit_p=pm.Normal("b", 0.5, 1.5) * pt.i1(kappa) / pt.i0(kappa), observed=16)
        return pg.PolyaGammaGibbs()


def compute_log_density(kappa, b):
    log_prior = stats.gamma.logpdf(kappa, 3, scale=1 / 1.5) + stats.norm.logpdf(b, 0.5, 1.5)
    log_angles = kappa * np.cos(ANGLES - 0.2).sum() - len(ANGLES) * np.log(special.i0(kappa))
    return log_prior + log_angles + log_binomial(16, 20, b * special.i1(kappa) / special.i0(kappa))


def test_the_call_gives_the_gradient_of_pytensor(step):
    assert_same_gradient(step.assignment.lowered)


@pytest.mark.parametrize("interface", ["driver", "pickled step"])
def test_both_interfaces_sample_every_variable(step, interface):
    assert set(step.vars) == set(step.model.value_vars)
    if interface == "driver":
        posterior = sample_on_threads(step.model, step=step, cores=2).posterior
    else:
        copy = cloudpickle.loads(cloudpickle.dumps(step))
        settings = {"chains": 2, "cores": 1, "tune": 120, "random_seed": 1, "compute_convergence_checks": False}
        posterior = pm.sample(2000, step=copy, model=copy.model, progressbar=False, **settings).posterior
    assert_matches_quadrature([posterior["kappa"], posterior["b"]], compute_log_density, (1e-3, 12), (-6, 9))


def build_named_dims():
    scales = pmd.HalfNormal("s", dims=("g", "o"))
    mean = pmd.Normal("a") * pmd.math.i0(scales).transpose("o", "g")
    pmd.Normal("y", mean, 1.3, observed=pmd.as_xtensor(ANGLES.reshape(3, 2), dims=("o", "g")))


def build_recurrence():
    def advance_level(level, rate):
        return level - 0.1 * rate * level**2

    start, rate = pt.constant(2.0, dtype="float64"), pm.HalfNormal("rate")
    levels = pytensor.scan(advance_level, outputs_info=[start], non_sequences=[rate], n_steps=6, return_updates=False)
    pm.Normal("y", pm.Normal("a") + levels, 0.7, observed=ANGLES)


def build_tabulated_prior():
    grid = np.linspace(0.1, 4, 30)
    pm.Normal("y", pm.Normal("a"), pm.Interpolated("s", grid, np.exp(-grid)), observed=ANGLES)


@pytest.mark.parametrize("define", [build_named_dims, build_recurrence, build_tabulated_prior])
def test_the_rest_of_the_model_keeps_its_coefficients(define):
    with pm.Model(coords={"g": range(2), "o": range(3)}) as model:
        define()
    lowered = pg.PolyaGammaGibbs(model=model).assignment.lowered
    assert [variable.rv.name for variable in lowered.coefficients] == ["a"]
    assert_same_density(lowered)


class BlackBox(Op):
    """The log density of independent Gumbel variables, with neither a gradient nor a compiled form."""

    def make_node(self, value):
        return Apply(self, [value], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(-np.sum(inputs[0] + np.exp(-inputs[0])))


def test_a_model_without_structure_or_gradient_is_sampled():
    with pm.Model() as model:
        pm.Potential("y", BlackBox()(pm.Normal("b", 0.5, 2, shape=10)))
    grid = np.linspace(-6, 12, 10_001)
    weights = stats.norm.pdf(grid, 0.5, 2) * stats.gumbel_r.pdf(grid)
    mean = np.average(grid, weights=weights)
    draws = sample_on_threads(model, 500).posterior["b"]
    assert_moments(draws[..., 3], mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights)))


def test_an_exception_in_the_call_rejects_the_proposal():
    with pm.Model() as model:
        b = pm.Normal("b", 0.3, 1.2)
        pm.Normal("y", Assert()(0 * b, b < 1), observed=0.0)
    expected = stats.truncnorm(-np.inf, 0.7 / 1.2, 0.3, 1.2)
    assert_moments(sample_by_step(model).posterior["b"], expected.mean(), expected.std())
