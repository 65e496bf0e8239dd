"""Convert the simple parts of expressions to nodes of the θ tape and to linear combinations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pymc_pg.graph.algebra import as_form, multiply
from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.rowwise.expression import Expression, Factor, Monomial, split_monomial
from pymc_pg.graph.rowwise.piecewise import expand_normal_interval
from pymc_pg.graph.scalars import ZERO, NodeArray, TapeBuilder
from pymc_pg.graph.tape_functions import (
    record_directly,
    record_log1mexp,
    record_log_add_exp,
    record_log_normal_cdf,
    record_normal_cdf,
)
from pymc_pg.graph.values import NoRuleError
from pymc_pg.numerics.arrays import Ints
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.numerics.tape import ONE, Operation


class Converter:
    """Converts the expressions of one group of rows. An array of nodes has one element, or one for each row."""

    def __init__(self, tape: TapeBuilder, row_count: int) -> None:
        self.tape, self.row_count = tape, row_count
        self._nodes: dict[Factor, Ints] = {}
        self._forms: dict[Factor, LinearCombination] = {}

    def to_value(self, expression: Expression) -> Any:
        """Return a predictor-free expression as a constant array or a `NodeArray`."""
        constant = expression.constant
        return NodeArray(self.to_nodes(expression)) if constant is None else np.asarray(constant)

    def to_nodes(self, expression: Expression) -> Ints:
        """Return the nodes of a predictor-free expression."""
        total = np.asarray(ZERO)
        for monomial, weight in expression.terms.items():
            weights = self.tape.add_constants(weight)
            total = self.tape.add_nodes(Operation.ADD_PRODUCT, total, self._convert_monomial(monomial), weights)
        return total

    def to_form(self, expression: Expression) -> LinearCombination:
        """Return an affine expression as a vector with an element for each row."""
        shape = (self.row_count,)
        total = LinearCombination(shape, ())
        for monomial, weight in expression.terms.items():
            free, varying = split_monomial(monomial)
            term: Any = NodeArray(self._convert_monomial(free)) if free else np.ones(())
            if varying:
                term = multiply(self.tape, self._convert_predictor(varying[0][0]), term)
            if isinstance(weight, np.ndarray) and monomial:
                total += multiply(self.tape, as_form(term), weight)
            else:
                total += as_form(term).broadcast_to(shape).scale_elements(weight)
        return total

    def to_total(self, expression: Expression) -> LinearCombination:
        """Return a vector whose sum is that of a predictor-free expression over the rows."""
        nodes, totals = [np.zeros(0, np.int64)], [np.zeros(0)]
        for monomial, weight in expression.terms.items():
            ids, weights = self._convert_monomial(monomial), np.broadcast_to(weight, self.row_count)
            distinct, index = np.unique(ids, return_inverse=True)
            nodes.append(distinct)
            totals.append(np.bincount(index, weights) if ids.size > 1 else weights.sum(keepdims=True))
        return as_form(NodeArray(np.concatenate(nodes))).scale_elements(np.concatenate(totals))

    def _convert_predictor(self, factor: Factor) -> LinearCombination:
        if factor.arguments:  # a function of θ
            return as_form(self.to_value(*factor.arguments))
        if factor not in self._forms:
            form, index = factor.payload
            self._forms[factor] = form.take(np.asarray(index))
        return self._forms[factor]

    def _convert_monomial(self, monomial: Monomial) -> Ints:
        product = np.asarray(ONE)
        for factor, power in monomial:
            nodes = self._convert_factor(factor)
            if abs(power) != 1:
                nodes = self.tape.add_nodes(Operation.POWER, nodes, self.tape.add_constant(float(abs(power))))
            product = self.tape.add_nodes(Operation.MULTIPLY if power > 0 else Operation.DIVIDE, product, nodes)
        return product

    def _convert_factor(self, factor: Factor) -> Ints:
        if factor.operation == RowOperation.PARAMETER:
            return factor.payload
        if factor.operation == RowOperation.LOG_NORMAL_INTERVAL:
            return self.to_nodes(expand_normal_interval(*factor.arguments))
        if factor not in self._nodes:
            if factor.operation not in _TAPE_FUNCTIONS:
                raise NoRuleError
            function = partial(_TAPE_FUNCTIONS[factor.operation], self.tape)
            self._nodes[factor] = self.tape.map_distinct(function, *map(self.to_nodes, factor.arguments))
        return self._nodes[factor]


_TAPE_FUNCTIONS: dict[RowOperation, Callable[..., int]] = {
    **{
        RowOperation[name]: record_directly(Operation[name])
        for name in RowOperation.__members__.keys() & Operation.__members__.keys()
    },
    RowOperation.IDENTITY: lambda tape, node: node,
    RowOperation.LOG_SIGMOID: lambda tape, node: tape.add_negation(
        tape.add_node(Operation.SOFTPLUS, tape.add_negation(node))
    ),
    RowOperation.NORMAL_CDF: record_normal_cdf,
    RowOperation.LOG_NORMAL_CDF: record_log_normal_cdf,
    RowOperation.LOG1MEXP: record_log1mexp,
    RowOperation.LOG_ADD_EXP: record_log_add_exp,
    RowOperation.MAXIMUM: TapeBuilder.add_extremum,
}
