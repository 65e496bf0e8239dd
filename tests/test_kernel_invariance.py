"""Joint-distribution tests of each Markov kernel alone, where no later kernel can hide its fault."""

import numpy as np
import pymc as pm
import pytest
import test_joint_distribution as harness
from reference import MAX_Z_SCORE, both_samplers, log_binomial
from scipy import stats
from scipy.special import expit

from pymc_pg.latent.conditional import Block
from pymc_pg.latent.ordering import compute_ordering
from pymc_pg.mcmc import plan
from pymc_pg.mcmc.kernels import sparse_columns

FIRST, SECOND = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])


def build_crossed():
    def define_model(y):
        first, second = (pm.HalfNormal(f"s{name}", 1.2) * pm.Normal(name, shape=2) for name in "uv")
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0.5, 0.7) + first[FIRST] + second[SECOND], observed=y)

    def simulate_joint(rng, n):
        a, scales, (u, v) = rng.normal(0.5, 0.7, n), np.abs(rng.normal(0, 1.2, (2, n))), rng.normal(size=(2, n, 2))
        logit = a[:, None] + scales[0, :, None] * u[:, FIRST] + scales[1, :, None] * v[:, SECOND]
        point = {"a": a, "u": u, "v": v, "su_log__": np.log(scales[0]), "sv_log__": np.log(scales[1])}
        return point, rng.binomial(1, expit(logit))

    return define_model, simulate_joint


def build_wide():
    X, mean, scale = (
        np.array([[1.0, -0.8, 0.3, 2.0], [1.0, 1.3, -1.1, 0.4]]),
        np.array([0.5, -0.3, 1, 0]),
        [1, 2, 0.5, 1.5],
    )

    def define_model(y):
        pm.Binomial("y", 2, logit_p=X @ pm.Normal("b", mean, scale) - 0.7, observed=y)

    def simulate_joint(rng, n):
        b = rng.normal(mean, scale, (n, 4))
        return {"b": b}, rng.binomial(2, expit(b @ X.T - 0.7))

    return define_model, simulate_joint


def build_conflict():
    """Draws of the prior rarely conflict with their data, so these are exact draws given one data set."""
    trials, grid = np.array([52, 54]), 0.01 * np.sinh(np.linspace(-9, 9, 200_001))

    def define_model(y):
        pm.Binomial("y", trials, logit_p=pm.StudentT("b", 7, mu=0, sigma=0.01, shape=2), observed=y)

    def simulate_joint(rng, n):
        weights = stats.t.pdf(grid, 7, 0, 0.01) * np.exp(log_binomial(*[trials[:, None]] * 2, grid)) * np.gradient(grid)
        return {"b": np.column_stack([rng.choice(grid, n, p=row / row.sum()) for row in weights])}, np.tile(
            trials, (n, 1)
        )

    return define_model, simulate_joint


@pytest.fixture(autouse=True)
def register_models(monkeypatch):
    monkeypatch.setitem(harness.MODELS, "crossed", build_crossed())
    monkeypatch.setitem(harness.MODELS, "conflict", build_conflict())
    correlated = harness.build_regression(
        lambda: pm.MvNormal("b", [0.5, -0.3], [[1.0, 0.9], [0.9, 1.5]]),
        lambda rng, size: rng.multivariate_normal([0.5, -0.3], [[1.0, 0.9], [0.9, 1.5]], size[0]),
    )
    monkeypatch.setitem(harness.MODELS, "correlated", correlated)
    heavy = harness.build_regression(
        lambda: pm.Cauchy("b", 0.5, 100, shape=2), lambda rng, size: 0.5 + 100 * rng.standard_cauchy(size)
    )
    monkeypatch.setitem(harness.MODELS, "Cauchy separated", heavy)
    monkeypatch.setitem(harness.MODELS, "wide", build_wide())
    monkeypatch.setattr("pymc_pg.mcmc.kernels.reflective_hmc.MAX_DEVIANCE_FRACTION", np.inf)


@pytest.fixture
def enable_sparse_columns(monkeypatch):
    monkeypatch.setattr(sparse_columns, "MIN_PASS_COST_NS", 0)
    monkeypatch.setattr(sparse_columns, "MAX_ROW_FRACTION", 1)


DRAW_OMEGA = "draw_auxiliary_variables"


@pytest.mark.parametrize(
    ("name", "kernel_names"),
    [
        ("Student", {DRAW_OMEGA, "draw_block"}),
        ("non-centered", {"apply_split_hmc"}),
        ("LKJ non-centered", {"update_jointly"}),
        ("negative binomial", {"update_jointly"}),
        ("centered", {DRAW_OMEGA, "update_coordinate"}),
        ("horseshoe", {DRAW_OMEGA, "sweep_local_scales"}),
        ("horseshoe", {DRAW_OMEGA, "rescale_jointly"}),
        ("Cauchy separated", {"slice_along_lines"}),
        ("separated", {"apply_reflective_hmc"}),
        ("wide", {"apply_reflective_hmc"}),
        ("conflict", {"jump_between_modes"}),
        ("conflict", {"jump_along_line"}),
    ],
    ids=lambda value: value if isinstance(value, str) else max(value - {DRAW_OMEGA}),
)
def test_a_kernel_keeps_the_joint_distribution(name, kernel_names):
    assert harness.compute_max_z_score(name, True, kernel_names) < MAX_Z_SCORE


def test_slices_of_hyperparameters_keep_the_joint_distribution(monkeypatch):
    monkeypatch.setattr("pymc_pg.mcmc.adaptation.build_window_ends", lambda tune: [])
    assert harness.compute_max_z_score("centered", True, {"update_by_slices"}) < MAX_Z_SCORE


def test_long_trajectories_keep_the_joint_distribution(monkeypatch):
    monkeypatch.setattr("pymc_pg.mcmc.adaptation.MAX_LONG_TRAJECTORY_RATE", np.inf)
    monkeypatch.setattr("pymc_pg.mcmc.kernels.split_hmc.MIN_LONG_SCALE", 0.0)
    assert harness.compute_max_z_score("non-centered", True, {"apply_split_hmc"}) < MAX_Z_SCORE


def test_sparse_columns_keep_the_joint_distribution(enable_sparse_columns):
    assert harness.compute_max_z_score("correlated", True, {"sweep_sparse_columns"}) < MAX_Z_SCORE


@both_samplers
def test_several_blocks_keep_the_joint_distribution(boost, monkeypatch):
    def split_factors(model, elements):
        first, second, intercept = model.groups
        return [Block(model, compute_ordering(model, np.concatenate([group, intercept]))) for group in (first, second)]

    monkeypatch.setattr(plan, "partition_coefficients", split_factors)
    assert harness.compute_max_z_score("crossed", boost) < MAX_Z_SCORE


@pytest.fixture
def require_nuts(monkeypatch):
    monkeypatch.setattr("pymc_pg.frontend.assignment.MAX_GRADIENT_FREE_COUNT", 0)


@pytest.mark.parametrize(
    ("max_root_size", "max_short_tree_size"), [(0, 0), (150, 40)], ids=["diagonal trees", "dense end points"]
)
def test_nuts_keeps_the_joint_distribution(max_root_size, max_short_tree_size, require_nuts, monkeypatch):
    monkeypatch.setattr("pymc_pg.mcmc.metric.MAX_ROOT_SIZE", max_root_size)
    monkeypatch.setattr("pymc_pg.mcmc.kernels.nuts.MAX_SHORT_TREE_SIZE", max_short_tree_size)
    assert harness.compute_max_z_score("LKJ non-centered", True, {"apply_nuts"}) < MAX_Z_SCORE


@pytest.fixture
def fix_factor(require_nuts, monkeypatch):
    """NUTS gets a fixed factor, a diagonal transport and a shear."""
    monkeypatch.setattr("pymc_pg.mcmc.schedule.BlockKernels.can_follow_theta", False)
    monkeypatch.setattr("pymc_pg.mcmc.metric.MAX_ROOT_SIZE", 3)


def test_nuts_with_a_fixed_factor_keeps_the_joint_distribution(fix_factor):
    assert harness.compute_max_z_score("LKJ non-centered", True, {"apply_nuts"}) < MAX_Z_SCORE


@pytest.fixture
def halve_steps(require_nuts, monkeypatch):
    """Steps keep their maximum size, so that most are halved."""

    def keep_step_size(self, kernel, window_index):
        kernel.step_size = 1.0

    monkeypatch.setattr("pymc_pg.mcmc.integrator.MAX_STEP_ERROR", 0.4)
    monkeypatch.setattr("pymc_pg.mcmc.nuts_adaptation.NutsAdaptation._start_window", keep_step_size)


def test_halved_steps_keep_the_joint_distribution(halve_steps):
    assert harness.compute_max_z_score("LKJ non-centered", True, {"apply_nuts"}) < MAX_Z_SCORE


NUTS_MODULES = ("mcmc.integrator", "", ""), ("mcmc.kernels.nuts", "", "")


def test_a_dropped_kinetic_energy_in_nuts_is_seen(require_nuts, plant_fault):
    plant_fault(
        ("mcmc.integrator", "compute_dot(momentum, momentum) / 2 - log_density", "-log_density"),
        ("mcmc.integrator", "compute_dot(point.momentum, point.momentum) / 2 - log_density", "-log_density"),
        NUTS_MODULES[1],
    )
    assert harness.compute_max_z_score("LKJ non-centered", True, {"apply_nuts"}) > 2 * MAX_Z_SCORE


@pytest.mark.parametrize(
    "edits",
    [
        [
            ("log_density -= transport.system.log_determinant", "pass"),
            (" - density.transport.system.log_determinant", ""),
        ],
        [("+= apply_transform(", "+= 0 * apply_transform("), ("= invert_transform(", "= 0 * invert_transform(")],
    ],
    ids=["log determinant", "Jacobian"],
)
def test_a_dropped_term_in_nuts_is_seen(edits, require_nuts, plant_fault):
    plant_fault(*(("mcmc.joint_density", *edit) for edit in edits), *NUTS_MODULES)
    assert harness.compute_max_z_score("LKJ non-centered", True, {"apply_nuts"}) > 2 * MAX_Z_SCORE


THETA_UPDATES = "mcmc.kernels.hyperparameter_metropolis"


@both_samplers
def test_a_dropped_log_determinant_is_seen(boost, plant_fault):
    plant_fault(
        (THETA_UPDATES, " - whitened.factors[whitened.current_index].log_determinant", ""),
        (THETA_UPDATES, "factor, whitened.z)", "factor, whitened.z) + factor.log_determinant"),
    )
    assert harness.compute_max_z_score("non-centered", boost) > 2 * MAX_Z_SCORE


def test_a_dropped_jacobian_is_seen(plant_fault):
    plant_fault(
        ("mcmc.proposals", "-apply_transform(", "0 * apply_transform("),
        ("mcmc.proposals", "+= invert_transform(", "+= 0 * invert_transform("),
        (THETA_UPDATES, "", ""),
    )
    assert harness.compute_max_z_score("LKJ non-centered", boost=True) > 2 * MAX_Z_SCORE


def test_a_wrong_exponent_of_a_threshold_is_seen(plant_fault):
    plant_fault(("mcmc.kernels.reflective_hmc", " / polyhedron.exponents[i]", " * 3"))
    assert harness.compute_max_z_score("wide", True, {"apply_reflective_hmc"}) > 2 * MAX_Z_SCORE


def test_a_dropped_jacobian_between_modes_is_seen(plant_fault):
    plant_fault(("mcmc.kernels.mode_jump", "+= modes[source].factors[0].log_determinant", "+= factor.log_determinant"))
    assert harness.compute_max_z_score("conflict", True, {"jump_between_modes"}) > 2 * MAX_Z_SCORE


def test_a_dropped_prior_gradient_in_sparse_columns_is_seen(enable_sparse_columns, plant_fault):
    plant_fault(("mcmc.kernels.sparse_columns", "(kernel.gradient[j] - ", "(0 - "))
    assert harness.compute_max_z_score("correlated", True, {"sweep_sparse_columns"}) > 2 * MAX_Z_SCORE
