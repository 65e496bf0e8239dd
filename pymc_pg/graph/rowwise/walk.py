"""A walk from the output of a graph to its leaves. It carries the flat index of the element that each row needs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable

from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.rowwise.bounds import UNBOUNDED, Bounds
from pymc_pg.graph.rowwise.expression import Expression, Factor, SplitRowsError, as_expression
from pymc_pg.graph.rowwise.piecewise import switch
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.numerics.arrays import Ints
from pymc_pg.numerics.row_operations import RowOperation

type Index = int | Ints  # a flat position, the same in all rows or one for each
type Plan = Callable[[Walk, Index], Expression]


class Walk:
    """The expansion of one group of rows."""

    def __init__(
        self, tape: TapeBuilder, get_plan: Callable[[Variable], Plan], get_shape: Callable[[Variable], tuple[int, ...]]
    ) -> None:
        self.tape, self.get_plan, self.get_shape = tape, get_plan, get_shape
        self.sum_depth = 0  # inside an unrolled sum, splitting at each summand would give exponentially many groups
        self._expressions: dict[Any, tuple[Index, Expression]] = {}
        self._indices: dict[Any, tuple[Index, Index]] = {}
        self._leaves: dict[Any, list[tuple[Index, Expression]]] = {}

    def expand_elements(self, variable: Variable, index: Index) -> Expression:
        """Expand the elements at the flat positions `index` of `variable`."""
        key = variable, _get_key(index)
        if key not in self._expressions:  # the index is kept alive, since its address is in the key
            self._expressions[key] = index, self.get_plan(variable)(self, index)
        return self._expressions[key][1]

    def expand_broadcast(self, variable: Variable, target: tuple[int, ...], index: Index) -> Expression:
        """Expand the elements at `index` of `variable`, broadcast to the shape `target`."""
        source = self.get_shape(variable)
        if (size := math.prod(source)) == 1:
            return self.expand_elements(variable, 0)
        if size == math.prod(target):
            return self.expand_elements(variable, index)
        key = source, target, _get_key(index)
        if key not in self._indices:
            coordinates = np.unravel_index(index, target)[-len(source) :]
            self._indices[key] = index, compress_index(np.ravel_multi_index(coordinates, source, mode="clip"))
        return self.expand_elements(variable, self._indices[key][1])

    def expand_switch(self, node: Apply, target: tuple[int, ...], index: Index) -> Expression:
        condition = self.expand_broadcast(node.inputs[0], target, index)
        mask = condition.constant
        if mask is not None and (isinstance(mask, float) or not self.sum_depth):
            return self.expand_broadcast(node.inputs[1 if require_uniform(mask != 0) else 2], target, index)
        return switch(condition, *[self.expand_broadcast(branch, target, index) for branch in node.inputs[1:]])

    def get_leaf(self, operation: RowOperation, form: LinearCombination | None, index: Index) -> Expression:
        """Return the elements of `form` at `index`, or the nodes `index`. Equal leaves are one factor."""
        known = self._leaves.setdefault((id(form), index if isinstance(index, int) else (index[0], index[-1])), [])
        for other, leaf in known:
            if other is index or np.array_equal(other, index):
                return leaf
        if form is not None:
            factor = Factor(operation, (), UNBOUNDED, (form, index))
        else:
            nodes, tape = np.asarray(index), self.tape
            if (values := tape.get_constants(nodes)) is not None:
                return as_expression(values)
            is_positive = tape.are_positive(nodes)
            upper = 1.0 if is_positive and tape.are_probabilities(nodes) else math.inf
            bounds = Bounds(0.0 if is_positive else -math.inf, upper, is_positive, tape.are_finite(nodes))
            factor = Factor(operation, (), bounds, nodes)
        known.append((index, Expression.from_factor(factor)))
        return known[-1][1]


def _get_key(index: Index) -> Any:
    return index if isinstance(index, int) else (id(index),)


def compress_index(index: Any) -> Index:
    if not np.ndim(index):
        return int(index)
    return int(index[0]) if index[0] == index[-1] and (index == index[0]).all() else index


def require_uniform(labels: Any) -> int:
    if not isinstance(label := compress_index(labels), int):
        raise SplitRowsError(labels)
    return label
