"""The step samples the current model and data, from the requested start, with code of the current version."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from reference import QUIET, assert_mean, sample_by_step

import pymc_pg as pg
from pymc_pg.mcmc.metropolis import accept_proposal


def build_model():
    with pm.Model() as model:
        pm.Binomial("y", 100, logit_p=pm.Normal("b", 0, 2), observed=pm.Data("successes", [10]))
    return model


def run_steps(step, point, count=1000):
    draws = []
    for _ in range(count):
        point, _ = step.step(point)
        draws.append(point["b"])
    return np.array([draws[10:]]), point


@pytest.mark.parametrize("is_in_place", [False, True], ids=["replaced", "in place"])
@pytest.mark.parametrize("is_started", [False, True], ids=["before the chain", "within a batch"])
def test_direct_steps_follow_new_data(is_started, is_in_place):
    model = build_model()
    step, point = pg.PolyaGammaGibbs(model=model, rng=1), model.initial_point()
    step.stop_tuning()
    if is_started:
        _, point = run_steps(step, point, 15)
    if is_in_place:
        model["successes"].get_value(borrow=True)[:] = 90
    else:
        pm.set_data({"successes": [90]}, model=model)
    assert_mean(run_steps(step, point)[0], 2.18)


@pytest.mark.parametrize(
    "add_term",
    [
        lambda b: pm.Binomial("more", 1000, logit_p=b, observed=900),
        lambda b: pm.Potential("more", pm.logp(pm.Binomial.dist(1000, logit_p=b), 900)),
    ],
    ids=["likelihood", "Potential"],
)
def test_a_term_added_after_the_step_is_sampled(add_term):
    with build_model() as model:
        step = pg.PolyaGammaGibbs()
        add_term(model["b"])
        result = pm.sample(step=step, chains=2, cores=1, random_seed=1, **QUIET)
    assert_mean(result.posterior["b"], 1.566)


def test_rejected_data_are_not_kept():
    with pm.Model() as model:
        pm.Binomial("y", 100, logit_p=pm.Flat("b"), observed=pm.Data("successes", [10]))
        step = pg.PolyaGammaGibbs()
        pm.set_data({"successes": [100]})
        for _ in range(2):
            with pytest.raises(pg.ImproperPosteriorError):
                pm.sample(step=step, **QUIET)
        pm.set_data({"successes": [10]})
        result = pm.sample(step=step, chains=2, cores=1, model=model, random_seed=1, **QUIET)
    assert_mean(result.posterior["b"], -2.2425)  # ψ(10) − ψ(90)


def draw_first(model, name, **settings):
    """The textbook sampler barely moves in one transition on millions of trials."""
    return sample_by_step(model, 1, tune=0, chains=20, boost=False, **settings).posterior[name].to_numpy()


@pytest.mark.parametrize(
    "build_scale",
    [lambda: pm.Beta("s", 2, 3), lambda: pm.Gamma("s", mu=1.3, sigma=0.7)],
    ids=["Beta", "Gamma"],
)
def test_starts_are_dispersed_under_any_hyperprior(build_scale):
    with pm.Model() as model:
        pm.Binomial("y", 10**7, logit_p=pm.Normal("b", -14, build_scale()), observed=4)
    draws = draw_first(model, "b")
    assert draws.std() > 0.2


@pytest.mark.parametrize("cores", [1, 2])
def test_initvals_at_the_default_point_are_followed(cores):
    with pm.Model() as model:
        pm.Binomial("y", 10**7, logit_p=pm.Normal("b", -20, 10), observed=4)
    settings = {"initvals": {"b": -20}, "tune": 0, "chains": 2, "cores": cores}
    np.testing.assert_allclose(sample_by_step(model, 1, boost=False, **settings).posterior["b"], -20, atol=0.05)
    result = pg.sample(1, step=pg.PolyaGammaGibbs(model=model, boost=False), quiet=True, **settings)
    np.testing.assert_allclose(result.posterior["b"], -20, atol=0.05)


def test_initvals_for_one_variable_leave_the_others_dispersed():
    with pm.Model() as model:
        pm.Binomial("y", 10**7, logit_p=pm.math.stack([pm.Normal(name, 0, 10) for name in "ab"]), observed=[4, 4])
    np.testing.assert_allclose(draw_first(model, "a", initvals={"a": -20}), -20, atol=0.05)
    assert draw_first(model, "b", initvals={"a": -20}).std() > 0.4


@pytest.mark.parametrize(("log_ratio", "expected"), [(math.nan, 0), (math.inf, 0), (-math.inf, 0), (0.0, 1), (3.0, 1)])
def test_only_a_finite_metropolis_ratio_is_accepted(log_ratio, expected):
    model = build_model()
    step = pg.PolyaGammaGibbs(model=model, rng=1)
    step.step(model.initial_point())
    context = step._buffer.chain.context
    assert [accept_proposal(context, log_ratio) for _ in range(20)] == [expected] * 20
    assert context.info.acceptance_probability == expected


DRAW_SCRIPT = "import pymc_pg as pg; print(pg.draw_polya_gamma(1, 0, size=5000, rng=1).mean())"


@pytest.fixture
def package_copy(tmp_path):
    shutil.copytree(Path(pg.__file__).parent, tmp_path / "pymc_pg", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "pymc_pg"


def run_script(script, package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", script]
    return float(subprocess.check_output(command, cwd=package.parent, env=environment))


def test_an_upgrade_of_an_inlined_function_replaces_the_cached_code(package_copy):
    assert run_script(DRAW_SCRIPT, package_copy) == pytest.approx(0.25, abs=0.02)
    assert list(package_copy.rglob("*.nbc"))
    inlined = package_copy / "numerics/polya_gamma/unit_shape.py"
    inlined.write_text(inlined.read_text("utf-8").replace("    return total\n", "    return 2 * total\n"), "utf-8")
    assert run_script(DRAW_SCRIPT, package_copy) == pytest.approx(0.5, abs=0.04)


def test_no_cache_directory_is_needed(package_copy):
    """A file in place of each cache directory makes it unwritable, even for root."""
    for directory in [package_copy, *filter(Path.is_dir, list(package_copy.rglob("*")))]:
        (directory / "__pycache__").touch()
    blocked = str(package_copy / "__pycache__")
    assert run_script(DRAW_SCRIPT, package_copy, HOME=blocked, XDG_CACHE_HOME=blocked) == pytest.approx(0.25, abs=0.02)
    assert not list(package_copy.parent.rglob("*.nbc"))
