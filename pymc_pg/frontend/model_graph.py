"""The user's model as PyMC defines it: the terms of its log density, and its initial point."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pymc as pm
from pymc.distributions.transforms import ZeroSumTransform
from pymc.logprob.basic import transformed_conditional_logp
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorType

from pymc_pg.frontend.closed_forms import apply_transform, build_term, find_given_factors, has_closed_form
from pymc_pg.frontend.distributions import unwrap_distribution
from pymc_pg.frontend.initial_point import compute_initial_point
from pymc_pg.graph.named_dims import find_tensor_equivalents
from pymc_pg.graph.numeric import Evaluator
from pymc_pg.graph.row_sums import as_dots

type Point = Mapping[str, np.ndarray]


class ModelGraph:
    """The graphs that the analysis reads. They may mention value variables and random variables alike.

    The value variables of `untransformed` are taken to be the variables themselves. With `keep_centered`,
    no prior is rewritten in non-centered form.
    """

    def __init__(self, model: pm.Model, untransformed: Collection[Variable] = (), keep_centered: bool = False) -> None:
        self.model, self.keep_centered, rvs = model, keep_centered, model.basic_RVs
        self._free_rvs = set(model.free_RVs)
        self.is_verified = False  # whether the density check has matched a lowering of this graph
        self.cholesky_products: dict[Variable, Variable] = {}  # for the sampler: see `find_cholesky_products`
        self.distributions = {rv: unwrap_distribution(rv) for rv in rvs}
        constrained = {rv: _build_constrained_value(model, rv) for rv in rvs}
        # A zero-sum variable is read after its transform, which has unit Jacobian and would make it dense.
        zero_sums = {rv: rv.type() for rv in rvs if self.get_zero_sum_axes(rv)}
        self.inputs = {rv: zero_sums.get(rv, model.rvs_to_values[rv]) for rv in rvs}
        self.transforms = dict(model.rvs_to_transforms) | dict.fromkeys([*zero_sums, *untransformed])
        self.aliases = {rv: constrained[rv] if self.transforms[rv] else self.inputs[rv] for rv in rvs}
        self.aliases |= {placeholder: constrained[rv] for rv, placeholder in zero_sums.items()}
        self.initial_point: Point = compute_initial_point(model, self.distributions, constrained)
        self.initial_point = dict(self.initial_point) | {
            self.inputs[rv].name: np.asarray(self.build_evaluator(self.initial_point)(constrained[rv]))
            for rv in untransformed
        }
        self.terms, variables = self._build_terms()
        if any(type(variable.type) is XTensorType for variable in variables):
            roots = self._list_roots(self.terms.values())
            self.aliases |= find_tensor_equivalents([*roots, *self.aliases.values()], self.aliases.keys())
            variables = self.list_ancestors(roots)
        # Alias variables to equal ones that the rules cover more cheaply, or as PyMC compiles them.
        self.aliases |= as_dots(variables) | find_given_factors(variables)

    def _build_terms(self) -> tuple[dict[Variable, Variable], list[Variable]]:
        """The term of each random variable and Potential, and all the ancestors of the terms and parameters."""
        rvs, inputs, transforms = self.model.basic_RVs, self.inputs, self.transforms
        potentials = {potential: potential for potential in self.model.potentials}
        if all(has_closed_form(distribution.rv, inputs) for distribution in self.distributions.values()):
            terms = {
                rv: build_term(rv, self.distributions[rv], inputs[rv], self.aliases[rv], transforms[rv]) for rv in rvs
            }
            variables = self.list_ancestors(self._list_roots([*terms.values(), *potentials]))
            if not (any(map(_is_random_state, variables)) and self.is_random(*terms.values())):
                return terms | potentials, variables
        densities = transformed_conditional_logp(rvs, rvs_to_values=inputs, rvs_to_transforms=transforms)
        terms = dict(zip(rvs, densities, strict=True)) | potentials
        return terms, self.list_ancestors(self._list_roots(terms.values()))

    def _list_roots(self, terms: Iterable[Variable]) -> list[Variable]:
        """`terms`, and the parameters of the distributions, which matchers read."""
        sources = (source for distribution in self.distributions.values() for source in distribution.rv.owner.inputs)
        return [*terms, *(source for source in sources if not _is_random_state(source))]

    def get_zero_sum_axes(self, rv: Variable) -> tuple[int, ...]:
        """The axes, counted from the end, along which the transform of `rv` makes it sum to zero."""
        transform, ndim = self.model.rvs_to_transforms[rv], rv.type.ndim
        # Importing `pymc.dims` to name its class would add rewrites to every model's log density.
        if type(transform).__module__.startswith("pymc.dims") and transform.name == "zerosum":
            return tuple(rv.type.dims.index(dim) - ndim for dim in transform.dims)
        return (
            tuple(axis % ndim - ndim for axis in transform.zerosum_axes) if type(transform) is ZeroSumTransform else ()
        )

    def get_initial_value(self, rv: Variable) -> np.ndarray:
        return self.initial_point[self.model.rvs_to_values[rv].name]

    def build_evaluator(self, point: Point) -> Evaluator:
        """Evaluates any of the model's variables at a point."""
        return Evaluator({value: point[value.name] for value in self.model.value_vars}, self.aliases)

    def list_ancestors(self, variables: Iterable[Variable]) -> list[Variable]:
        """Everything from which the values of `variables` are computed."""
        ancestors = list(dict.fromkeys(variables))
        visited = set(ancestors)
        for variable in ancestors:  # it grows, in breadth-first order
            if variable in self.aliases:
                parents = [self.aliases[variable]]
            else:
                parents = variable.owner.inputs if variable.owner else []
            for parent in parents:
                if parent not in visited:
                    visited.add(parent)
                    ancestors.append(parent)
        return ancestors

    def is_outcome(self, variable: Variable) -> bool:
        """Whether a term is a likelihood or a Potential, as opposed to a continuous prior."""
        return variable not in self._free_rvs or not variable.dtype.startswith("float")

    def is_random(self, *variables: Variable) -> bool:
        """Whether they depend on a random variable that is not part of the model, as a minibatch does."""
        return any(map(_is_random_state, self.list_ancestors(variables)))

    def list_free_ancestors(self, variables: Iterable[Variable]) -> list[Variable]:
        """The free random variables on which `variables` depend."""
        found = set(self.list_ancestors(variables))
        return [rv for rv in self.model.free_RVs if self.model.rvs_to_values[rv] in found]


def _is_random_state(variable: Variable) -> bool:
    return RandomType in type(variable.type).__mro__  # `isinstance` is five times slower for an abstract class


def _build_constrained_value(model: pm.Model, rv: Variable) -> Variable:
    value, transform = model.rvs_to_values[rv], model.rvs_to_transforms[rv]
    return value if transform is None else apply_transform(transform, "backward", value, rv)
