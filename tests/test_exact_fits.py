"""Outcomes without a residual, under proper priors."""

import numpy as np
import pymc as pm
import pytest
from densities import build_model, name_cases

import pymc_pg as pg

COLUMN = np.linspace(-1.3, 4.1, 70)
PAIRS = np.arange(70) // 2


def build_line():
    return pm.Normal("a", 0.5, 5) + pm.Normal("b", 0, 5) * COLUMN


def add_effects(index):
    return pm.Normal("u", pm.Normal("a"), pm.HalfNormal("tau"), shape=int(index.max()) + 1)[index]


IMPROPER = {
    "line": lambda: pm.Normal("y", build_line(), pm.HalfNormal("s"), observed=0.1 + 2.3 * COLUMN),
    "constant": lambda: pm.Normal("y", pm.Normal("a"), pm.Exponential("s", 1), observed=[3.3, 3.3]),
    "zeros": lambda: pm.Normal("y", pm.Normal("a"), pm.HalfCauchy("s", 1), observed=np.zeros(3)),
    "precision": lambda: pm.Normal("y", build_line(), tau=pm.HalfCauchy("s", 1), observed=COLUMN),
    "Student": lambda: pm.StudentT("y", nu=4, mu=build_line(), sigma=pm.HalfNormal("s"), observed=1 - COLUMN),
    "tied pairs": lambda: pm.Normal("y", add_effects(PAIRS), pm.HalfNormal("s"), observed=np.sin(PAIRS)),
}
PROPER = {
    "prior that vanishes": lambda: pm.Normal("y", build_line(), pm.InverseGamma("s", 2, 1), observed=COLUMN),
    "prior that outweighs": lambda: pm.Normal("y", pm.Normal("a"), pm.Gamma("s", 2.5, 1), observed=[3.3] * 3),
    "tiny noise": lambda: pm.Normal("y", build_line(), pm.HalfNormal("s"), observed=COLUMN + 1e-8 * np.sin(9 * COLUMN)),
    "last row differs": lambda: pm.Normal("y", build_line(), pm.HalfNormal("s"), observed=COLUMN + np.eye(70)[-1]),
    "effect for each row": lambda: pm.Normal("y", add_effects(np.arange(70)), pm.HalfNormal("s"), observed=COLUMN),
    "known scale": lambda: pm.Normal("y", add_effects(PAIRS), 0.5, observed=np.sin(PAIRS)),
    "conjugate prior": lambda: pm.Normal("y", pm.Normal("a", 0, s := pm.HalfNormal("s")), s, observed=[3.3] * 4),
}


@pytest.mark.parametrize(**name_cases(IMPROPER))
def test_a_scale_that_can_vanish_is_rejected(case):
    with pytest.raises(pg.ImproperPosteriorError, match=r"fits \d+ outcomes exactly, and the prior of 's'"):
        pg.PolyaGammaGibbs(model=build_model(case))


@pytest.mark.parametrize(**name_cases(PROPER))
def test_a_proper_posterior_is_accepted(case):
    model = build_model(case)
    assert set(pg.PolyaGammaGibbs(model=model).vars) == set(model.value_vars)
