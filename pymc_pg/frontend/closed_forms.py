"""PyMC's log density of plain distributions, from PyMC's own formulas but without rewriting.

`Model.logp` rewrites the whole graph, which takes far longer than analyzing it. The graphs built here mention other
random variables, for which an `Evaluator` has aliases.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV, precision_mv_normal_logp
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.distributions.transforms import CholeskyCovPacked, Interval, Ordered, ZeroSumTransform
from pymc.logprob.abstract import _logprob
from pymc.logprob.censoring import clip_logprob
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform, SimplexTransform, Transform
from pytensor.assumptions.core import LOWER_TRIANGULAR, FactState
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.type_other import NoneConst

from pymc_pg.frontend.distributions import Distribution
from pymc_pg.graph.numeric import evaluate_outputs
from pymc_pg.graph.templates import build_from_template, build_placeholder, describe_type

_TEMPLATE_MODULES = {"pymc.distributions.continuous", "pymc.distributions.discrete", "pytensor.tensor.random.basic"}
_GRAPH_READING_TYPES = (pm.TruncatedNormal.rv_type, pm.Interpolated.rv_type)
_MIXTURE_MODULE = "pymc.distributions.mixture"
_COMPONENT_INDICES = {CensoredRV: (0,), RandomWalkRV: (0, 1), AutoRegressiveRV: (2,), _LKJCholeskyCovRV: (3,)}
_OTHER_CLOSED_FORMS = (AutoRegressiveRV, CustomDistRV, DiracDeltaRV)
_CLOSED_FORM_MODULES = {
    *_TEMPLATE_MODULES,
    "pymc.distributions.multivariate",
    _MIXTURE_MODULE,
    "pymc.distributions.truncated",
}


def has_closed_form(rv: Variable, named: Collection[Variable]) -> bool:
    """Whether PyMC has a formula for the density, which it applies to the parameters as they are."""
    op, components = rv.owner.op, [rv.owner.inputs[index] for index in _list_component_indices(rv.owner)]
    if type(op) not in _COMPOUND_BUILDERS:
        if getattr(op, "inline_logprob", False):
            return False
        if not (type(op).__module__ in _CLOSED_FORM_MODULES or isinstance(op, _OTHER_CLOSED_FORMS)):
            return False
    return all(_is_distribution(part) and part not in named and has_closed_form(part, named) for part in components)


def _is_distribution(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RNGConsumerOp)


def _list_component_indices(node: Apply) -> Sequence[int]:
    """The inputs of a compound distribution that are distributions themselves, and not parameters."""
    if type(node.op).__module__ == _MIXTURE_MODULE:
        return range(2, len(node.inputs))
    return _COMPONENT_INDICES.get(type(node.op), ())


def has_template(op: Any) -> bool:
    """Whether PyMC's formulas for `op` depend only on the types of its parameters, and not on their graphs."""
    if type(op) in (pm.ZeroSumNormal.rv_type, pm.Multinomial.rv_type):
        return True
    return type(op).__module__ in _TEMPLATE_MODULES and type(op) not in _GRAPH_READING_TYPES


@dataclass(frozen=True)
class _Structure:
    """A distribution without its parameters. Its density depends on the class of its Op, not on the instance."""

    kind: type
    support_ndim: int
    inputs: tuple[_Structure | None, ...]  # None for a parameter
    output_types: tuple[Any, ...]
    output_index: int
    op: Any = field(compare=False)

    @classmethod
    def extract_structure(
        cls, rv: Variable, parameters: list[Variable], is_component: bool = False
    ) -> _Structure | None:
        """Append the parameters of `rv` and its components to `parameters`. None if the density has no template."""
        node = rv.owner
        inputs: list[_Structure | None] = []
        is_compound = type(node.op).__module__ == _MIXTURE_MODULE or type(node.op) is _LKJCholeskyCovRV
        if not (is_compound or has_template(node.op) or type(node.op) is DiracDeltaRV):
            return None
        component_indices = _list_component_indices(node)
        # The value has the full shape, so a component needs no size, whose graph may read other random variables.
        size = node.op.size_param(node) if is_component else None
        for index, source in enumerate(node.inputs):
            if index not in component_indices:
                parameters.append(NoneConst if source is size else source)
                inputs.append(None)
            elif (component := cls.extract_structure(source, parameters, is_component=True)) is None:
                return None
            else:
                inputs.append(component)
        output_types = tuple(map(describe_type, node.outputs))
        return cls(type(node.op), node.op.ndim_supp, tuple(inputs), output_types, rv.index, node.op)

    def build_rv(self, parameters: Iterator[Variable]) -> Variable:
        inputs = [
            next(parameters) if component is None else component.build_rv(parameters) for component in self.inputs
        ]
        return Apply(self.op, inputs, list(map(build_placeholder, self.output_types))).outputs[self.output_index]


def build_density(rv: Variable, value: Variable) -> Variable:
    """The log density of the distribution of `rv` at `value`."""
    op, inputs = rv.owner.op, rv.owner.inputs
    # PyMC rewrites a multivariate normal that was given its precision.
    if type(op) is pm.MvNormal.rv_type and inputs[-1].ndim == 2 and (tau := find_precision(inputs[-1])) is not None:
        return precision_mv_normal_logp(op, [value], *inputs[:-1], tau)
    if type(op) in _COMPOUND_BUILDERS:
        return _COMPOUND_BUILDERS[type(op)](rv, value)
    parameters: list[Variable] = []
    if (structure := _Structure.extract_structure(rv, parameters)) is None:
        return _logprob(op, [value], *inputs)
    return build_from_template(_build_density_of_structure, structure, [value, *parameters])


def _build_density_of_structure(structure: _Structure, value: Variable, *parameters: Variable) -> Variable:
    return _logprob(structure.op, [value], *structure.build_rv(iter(parameters)).owner.inputs)


def _build_censored_density(rv: Variable, value: Variable) -> Variable:
    """PyMC derives this from the Op's inner graph, a clip in which an absent bound is the variable itself."""
    clip = rv.owner.op.inner_outputs[0].owner
    outer = dict(zip(rv.owner.op.inner_inputs, rv.owner.inputs, strict=True))
    return clip_logprob(None, [value], *(outer[strip_batch_axes(source)] for source in clip.inputs))


def _build_random_walk_density(rv: Variable, value: Variable) -> Variable:
    """The density of the first element, plus that of the differences. Both distributions have time as axis 0."""
    initial, innovation = rv.owner.inputs[:2]
    series = pt.moveaxis(value, -rv.owner.op.ndim_supp, 0)
    return build_density(initial, series[:1])[0] + build_density(innovation, series[1:] - series[:-1]).sum(axis=0)


_COMPOUND_BUILDERS = {CensoredRV: _build_censored_density, RandomWalkRV: _build_random_walk_density}


def build_term(
    rv: Variable, distribution: Distribution, value: Variable, constrained: Variable, transform: Transform | None
) -> Variable:
    """The term of one variable in the model's log density. Only the sum of its elements has a meaning."""
    density = build_density(distribution.rv, distribution.align_value(constrained))
    if transform is None:
        return density
    jacobian = apply_transform(transform, "log_jac_det", value, rv)
    if distribution.is_wrapped:
        return density.sum() + jacobian.values.sum()
    return build_from_template(_add_jacobian, None, [density, jacobian])


def _add_jacobian(key: None, density: Variable, jacobian: Variable) -> Variable:
    return density + jacobian if density.ndim == jacobian.ndim else density.sum() + jacobian.sum()


def apply_transform(transform: Transform, method: str, value: Variable, rv: Variable) -> Variable:
    """The graph of `method`, which is "forward", "backward" or "log_jac_det", of the transform of `rv`."""
    kind = transform.__class__
    if kind in (LogTransform, LogOddsTransform, SimplexTransform):
        return build_from_template(_apply_fixed_transform, (method, kind), [value])
    if kind is ZeroSumTransform:
        return build_from_template(_apply_fixed_transform, (method, kind, tuple(transform.zerosum_axes)), [value])
    if kind is Ordered:
        return build_from_template(
            _apply_fixed_transform, (method, kind, transform.positive, transform.ascending), [value]
        )
    if kind is CholeskyCovPacked:
        order = len(evaluate_outputs([transform.diag_idxs], {})[0])
        return build_from_template(_apply_fixed_transform, (method, kind, order), [value])
    if kind in (Interval, IntervalTransform):
        bounds = transform.args_fn(*rv.owner.inputs)
        given = [pt.as_tensor(bound) for bound in bounds if bound is not None]
        return build_from_template(_apply_interval, (method, *(bound is not None for bound in bounds)), [value, *given])
    return getattr(transform, method)(value, *rv.owner.inputs)


def _apply_fixed_transform(key: tuple[Any, ...], value: Variable) -> Variable:
    method, kind, *arguments = key
    return getattr(kind(*arguments), method)(value)


def _apply_interval(key: tuple[str, bool, bool], value: Variable, *bounds: Variable) -> Variable:
    method, has_lower, has_upper = key
    transform = IntervalTransform(lambda: (bounds[0] if has_lower else None, bounds[-1] if has_upper else None))
    return getattr(transform, method)(value)


def find_cholesky_factor(covariance: Variable) -> Variable | None:
    """The `chol` from which PyMC built the covariance of a multivariate normal, if it was given one.

    For a constant `chol` this returns None: PyMC multiplies that out, upper triangle included.
    """
    node = strip_batch_axes(covariance).owner
    if node is None or not isinstance(getattr(node.op, "core_op", node.op), Dot):
        return None
    factor, transposed = node.inputs
    if not (factor.owner and isinstance(factor.owner.op, SpecifyAssumptions)):
        return None
    if (LOWER_TRIANGULAR, FactState.TRUE) not in factor.owner.op.assumptions:
        return None
    if all(isinstance(source, Constant) for source in graph_inputs([factor])):
        return None
    op = transposed.owner and transposed.owner.op
    return (
        factor
        if isinstance(op, DimShuffle) and op.is_matrix_transpose and transposed.owner.inputs[0] is factor
        else None
    )


def find_given_factors(variables: Iterable[Variable]) -> dict[Variable, Variable]:
    """For each Cholesky factor of a covariance that was built from `chol`, the lower triangle of `chol`.

    PyMC's compiled density makes this substitution, so it ignores the upper triangle and requires a positive diagonal.
    """
    factors = {}
    for variable in variables:
        op = variable.owner and getattr(variable.owner.op, "core_op", variable.owner.op)
        if type(op) is Cholesky and op.lower and (chol := find_cholesky_factor(variable.owner.inputs[0])) is not None:
            factors[variable] = pt.atleast_Nd(pt.tril(chol), n=variable.ndim)
    return factors


def find_precision(covariance: Variable) -> Variable | None:
    """The `tau` from which PyMC built the covariance of a multivariate normal, if it was given one."""
    node = strip_batch_axes(covariance).owner
    return node.inputs[0] if node and isinstance(getattr(node.op, "core_op", node.op), MatrixInverse) else None


def strip_batch_axes(variable: Variable) -> Variable:
    """The variable before PyMC added leading axes of length 1 to it."""
    while variable.owner and isinstance(variable.owner.op, DimShuffle) and variable.owner.op.is_left_expand_dims:
        variable = variable.owner.inputs[0]
    return variable
