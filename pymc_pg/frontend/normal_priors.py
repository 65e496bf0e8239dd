"""The log density of the most common prior, a normal one with a fixed scale, without interpreting PyMC's graph."""

import math
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_pg.graph.algebra import add, multiply
from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.interpreter import Interpreter
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import is_constant


def build_normal_densities(tape: TapeBuilder, standardized: LinearCombination, log_constant: float) -> list[Any]:
    """Abstract values whose elements sum to `log_constant` − ‖`standardized`‖² / 2."""
    return [multiply(tape, standardized, standardized).scale_elements(-0.5), np.array(log_constant)]


def read_fixed_normal_prior(interpreter: Interpreter, distribution: Variable, value: Variable) -> list[Any] | None:
    """The log density of the coefficients `value`, or None unless `distribution` is normal with valid constants."""
    node = distribution.owner
    if type(node.op) is not pm.Normal.rv_type or not isinstance(form := interpreter(value), LinearCombination):
        return None
    mu, sigma = map(interpreter, node.op.dist_params(node))
    if not (
        is_constant(mu) and is_constant(sigma) and np.isfinite(mu).all() and ((sigma > 0) & (sigma < np.inf)).all()
    ):
        return None
    if not form.size or np.broadcast_shapes(form.shape, mu.shape, sigma.shape) != form.shape:
        return None
    sigma = sigma.astype(np.float64)
    standardized = (add(interpreter.tape, form, mu, -1).simplify_terms() if mu.any() else form).scale_elements(
        1 / sigma
    )
    log_constant = -form.size * (np.log(sigma).mean() + math.log(2 * math.pi) / 2)
    return build_normal_densities(interpreter.tape, standardized, log_constant)
