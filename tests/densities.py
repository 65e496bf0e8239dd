"""The oracle for the front end: the lowered density must equal the one that PyMC compiles."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import compile as compile_graph
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

import pymc_pg as pg
from pymc_pg.frontend import analysis
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.latent.adjoints import add_form_adjoints
from pymc_pg.numerics.adjoints import add_adjoints

# No machine code, but the rewrites that keep log(sigmoid(x)) accurate far from zero.
UNCOMPILED = Mode("py", RewriteDatabaseQuery(include=["merge", "ShapeOpt", "canonicalize", "stabilize", "specialize"]))
NEAR = (0.2, 0.7)
FAR = (0.2, 1.0, 40.0)

_rng = np.random.default_rng(1)
N = 12
X = _rng.normal(size=(N, 3))
COLUMN = X[:, 0]
GROUP = np.arange(N) % 4
Y = np.array([0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 1])
COUNTS = _rng.integers(0, 6, N)
LABELS = np.arange(N) % 3


def add_bernoulli(logit, name="y"):
    return pm.Bernoulli(name, logit_p=logit, observed=Y)


def add_slopes(name="b"):
    return pm.Normal(name, 0.3, 1.7, shape=3)


def build_predictor():
    return pm.Normal("a", -0.2, 1.3) + pm.math.dot(X, add_slopes())


def build_model(define: Callable[[], object]) -> pm.Model:
    with pm.Model() as model:
        define()
    return model


def analyze_model(model: pm.Model) -> LoweredModel:
    """Analyze a model without the density check, so that a wrong proof cannot hide behind it."""
    return analysis.analyze_model(ModelGraph(model), model.free_RVs)


def assert_same_density(lowered: LoweredModel, scales: Sequence[float] = NEAR, rtol: float = 2e-7) -> None:
    """Compare at points where the coefficients are scattered by each of `scales`."""
    model, rng = lowered.graph.model, np.random.default_rng(2)
    summed_out = [variable.rv for variable in lowered.missing]
    terms = [variable for variable in (*model.basic_RVs, *model.potentials) if variable not in summed_out]
    with pytensor.config.change_flags(cxx=""):
        compute_logp = compile_graph(model.value_vars, model.logp(terms), mode=UNCOMPILED, on_unused_input="ignore")
    finite_count = 0
    for scale in np.repeat(scales, 2):
        point = dict(lowered.graph.initial_point)
        for variable in (*lowered.coefficients, *lowered.parameters):
            start = point[variable.value.name]
            if start.dtype.kind == "f":
                spread = scale if variable.rv not in lowered.exclusion_reasons else min(scale, 0.7)
                moved = start + spread * rng.normal(size=start.shape)
            else:
                moved = rng.integers(0, 2, start.shape)
            point[variable.value.name] = np.asarray(moved, start.dtype)
        with np.errstate(all="ignore"):
            expected = float(compute_logp(*(point[value.name] for value in model.value_vars)))
            position = lowered.build_position(point)
            actual = position.compute_log_density(lowered.latent) + lowered.compute_log_residual(point)
            actual -= lowered.compute_log_scale(position.node_values)
        for name, value in lowered.build_point(position).items():
            np.testing.assert_allclose(value, point[name], rtol=rtol, atol=rtol)
        if np.isfinite(expected):
            finite_count += 1
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=10 * rtol)
        elif scale <= 1:  # further out, PyMC's own density can underflow
            assert not np.isfinite(actual)
    assert finite_count


def assert_same_gradient(lowered: LoweredModel) -> None:
    """Compare the reverse pass in θ with PyTensor's gradient, for a model with no non-centered variable."""
    model, rng, latent = lowered.graph.model, np.random.default_rng(0), lowered.latent
    point = {name: start + rng.normal(0, 0.3, start.shape) for name, start in lowered.graph.initial_point.items()}
    position, adjoints = lowered.build_position(point), np.zeros(len(latent.tape.stored))
    add_form_adjoints(latent.loading_by_node, 1.0, position.get_row_sums(latent).score, position.x, adjoints)
    add_form_adjoints(latent.precision_by_node, -0.5, position.x, position.x, adjoints)
    latent.tape.link_reverse_call()
    add_adjoints(latent.prior_data.program, position.node_values, adjoints)
    gradient = model.dlogp([parameter.rv for parameter in lowered.parameters])
    with pytensor.config.change_flags(cxx=""):
        expected = model.compile_fn(gradient, mode="FAST_COMPILE", inputs=model.value_vars)(point)
    np.testing.assert_allclose(adjoints[latent.tape.inputs], expected, rtol=1e-6, atol=1e-9)


def assert_same_start(lowered: LoweredModel) -> None:
    """The step tells a default start from the user's own by comparing it with this one."""
    if not any(isinstance(strategy, str) for strategy in lowered.graph.model.rvs_to_initial_values.values()):
        for name, value in lowered.graph.model.initial_point().items():
            expected = np.where(np.isfinite(value), value, np.zeros_like(value))
            np.testing.assert_allclose(lowered.graph.initial_point[name], expected, 1e-6, 1e-12, strict=True)


def assert_steps(model: pm.Model, left: Collection[str] = ()) -> None:
    """The step takes all variables but `left`, and a few transitions keep them finite."""
    step = pg.PolyaGammaGibbs(model=model, rng=0)
    unassigned = {rv.name for rv in model.free_RVs if model.rvs_to_values[rv] not in step.vars}
    assert unassigned == set(left), pg.explain(model)
    point = start = dict(step.assignment.lowered.graph.initial_point)
    for _ in range(3):
        point, _ = step.step(point)
    for name, value in point.items():
        assert np.isfinite(value).all()
        assert (value.shape, value.dtype) == (start[name].shape, start[name].dtype)


def assert_read(
    model: pm.Model, coefficients: str, left: str = "", scales: Sequence[float] = NEAR, rtol: float = 2e-7
) -> LoweredModel:
    """Check the proof, the names of the coefficients and of the variables left to other steps, and the step."""
    lowered = analyze_model(model)
    assert {variable.rv.name for variable in lowered.coefficients} == set(coefficients.split())
    assert_same_density(lowered, scales, rtol)
    assert_same_start(lowered)
    assert_steps(model, left.split())
    return lowered


def name_cases(table: dict) -> dict:
    """Arguments of `pytest.mark.parametrize` for a table of named cases."""
    return {"argnames": "case", "argvalues": list(table.values()), "ids": list(table)}
