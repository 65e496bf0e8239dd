"""Follow the axis of rows through a graph, to prove that each row of a result depends on that row of the data alone."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.type import TensorType

from pymc_pg.graph.numeric import Evaluator, perform_node
from pymc_pg.graph.rules.indexing import IDENTITY_OPS

PROBE_LENGTH = 3  # of the axis of rows in an array that stands in for an indexed one. Its other axes are shorter
_CUSTOM_OPS = {"CustomDistRV", "CustomSymbolicDistRV", "SimulatorRV"}


class Rows(NamedTuple):
    """Index i along `axis` depends on row i of the data, and on no other row."""

    axis: int


class RowCount(NamedTuple):
    """A shape or a length. The elements in `mask` equal the number of rows, and the others do not depend on it."""

    mask: np.ndarray


class Reduced(Enum):
    """A value that follows from its values on the parts of any partition of the rows."""

    SUM = 1
    CONJUNCTION = 2


class Mixed(NamedTuple):
    """A value that is not known to be any of the above."""

    cause: str


type State = Rows | RowCount | Reduced | Mixed | None  # None is for a value that does not depend on the rows


class _MixedError(Exception):
    """No rule covers a node. The argument, if there is one, is the cause."""


class RowAxisAnalysis:
    """`evaluator` gives the values of whatever does not depend on the rows."""

    def __init__(self, sources: Mapping[Variable, State], evaluator: Evaluator) -> None:
        self._states, self._evaluator = dict(sources), evaluator

    def find_state(self, variable: Variable) -> State:
        for node in toposort([variable], blockers=self._states):
            states = [self._states.get(source) for source in node.inputs]
            try:
                state = self._apply_rule(node, states) if any(state is not None for state in states) else None
            except _MixedError as error:
                default = f"`{node.op}` combines different rows, or uses their number"
                inherited = (state for state in states if isinstance(state, Mixed))
                state = next(inherited, Mixed(error.args[0] if error.args else default))
            self._states |= dict.fromkeys(node.outputs, state)
        return self._states.get(variable)

    def observe_variable(self, rv: Variable, value: Variable) -> None:
        """Let `rv` stand for `value` in all later queries, whatever its parameters are."""
        self._states[rv] = self.find_state(value)

    def align_rows(self, operands: Sequence[tuple[Variable, int]], row_offsets: Sequence[int] = ()) -> int | None:
        """Return the axis of rows, counted from the end, when operands broadcast without their core axes.

        Each operand comes with its number of core axes. `row_offsets` has that axis, if it is already known.
        """
        offsets, states = set(row_offsets), [self.find_state(variable) for variable, _ in operands]
        for (variable, core_count), state in zip(operands, states, strict=True):
            if isinstance(state, Rows):
                offsets.add(state.axis - variable.type.ndim + core_count)
            elif state is not None:
                raise _MixedError(*[state.cause] if isinstance(state, Mixed) else [])
        if len(offsets) > 1 or max(offsets, default=-1) >= 0:
            raise _MixedError
        for offset in offsets:
            for (variable, core_count), state in zip(operands, states, strict=True):
                axis = variable.type.ndim - core_count + offset
                if state is None and axis >= 0 and variable.type.shape[axis] != 1:
                    raise _MixedError(
                        f"{_describe_variable(variable)} has an element for each row, but is not in `data`"
                    )
        return next(iter(offsets), None)

    def find_outcome_state(self, rv: Variable, value: Variable) -> State:
        """Return the state of an observed variable's log density, from its signature. `Mixed` may be pessimistic."""
        core_count = getattr(rv.owner.op, "ndim_supp", None)
        if core_count is None or _is_custom(rv.owner.op):
            return Mixed("")
        try:
            offset = self.align_rows([(value, core_count), *self._list_parameters(rv.owner)])
        except _MixedError as error:
            return Mixed(error.args[0] if error.args else "its distribution joins different rows")
        return None if offset is None else Rows(value.type.ndim - core_count + offset)

    def _apply_rule(self, node: Apply, states: list[State]) -> State:
        op, first = node.op, states[0]
        if hasattr(op, "dist_params") and hasattr(op, "ndim_supp"):
            return self._apply_distribution(node)
        if any(isinstance(state, Mixed) for state in states):
            raise _MixedError
        if type(op).__name__ in IDENTITY_OPS:
            return first
        if (
            isinstance(op, CheckAndRaise)
            and first is not None
            and all(state in (None, Reduced.CONJUNCTION) for state in states[1:])
        ):
            return first
        if isinstance(op, Shape | Shape_i):
            mask = np.arange(node.inputs[0].type.ndim) == (first.axis if isinstance(first, Rows) else -1)
            return _build_count(mask[op.i] if isinstance(op, Shape_i) else mask)
        if any(isinstance(state, Reduced) for state in states):
            return _apply_to_reduced(node, states)
        if isinstance(op, basic.Alloc):
            offsets = [k - len(states) for k, state in enumerate(states) if isinstance(state, RowCount)]
            return self._broadcast_operands(node, [(node.inputs[0], 0)], offsets)
        if isinstance(op, Reshape):
            return _apply_reshape(node, *states)
        if any(isinstance(state, RowCount) for state in states):
            return self._apply_to_counts(node, states)
        if isinstance(op, Elemwise):
            return self._broadcast_operands(node, [(source, 0) for source in node.inputs])
        if isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot):
            return self._apply_dot(node, *states)
        if isinstance(op, subtensor.Subtensor | subtensor.AdvancedSubtensor):
            return self._apply_indexing(op.idx_list, node.inputs[0], node.inputs[1:])
        if isinstance(op, subtensor.IncSubtensor) and isinstance(first, Rows):
            view = node.inputs[0][tuple(subtensor.unflatten_index_variables(node.inputs[2:], op.idx_list))]
            self.align_rows([(view, 0), (node.inputs[1], 0)])
            return first
        is_join = isinstance(op, basic.Join) and isinstance(first, Rows) and len(set(states)) == 1
        if is_join and Rows(op.axis % node.outputs[0].type.ndim) != first:
            return first
        return _apply_along_axes(node, first)

    def _broadcast_operands(
        self, node: Apply, operands: Sequence[tuple[Variable, int]], offsets: Sequence[int] = ()
    ) -> State:
        offset = self.align_rows(operands, offsets)
        return None if offset is None else Rows(node.outputs[0].type.ndim + offset)

    def _apply_distribution(self, node: Apply) -> State:
        """A distribution's `size` says where it has rows, but does not change its density."""
        if _is_custom(node.op):
            raise _MixedError
        size = node.op.size_param(node)
        count = None if size is None else self.find_state(size)
        offsets = (np.flatnonzero(count.mask) - len(count.mask)).tolist() if isinstance(count, RowCount) else []
        offset = self.align_rows(self._list_parameters(node), offsets)
        if offset is None:
            return count if isinstance(count, Mixed) else None
        return Rows(node.default_output().type.ndim - node.op.ndim_supp + offset)

    def _list_parameters(self, node: Apply) -> list[tuple[Variable, int]]:
        """Return each parameter of a distribution with its number of core axes. No other input may have rows."""
        parameters = node.op.dist_params(node)
        others = set(node.inputs).difference(parameters, [node.op.size_param(node)])
        if any(self.find_state(source) is not None for source in others if isinstance(source.type, TensorType)):
            raise _MixedError
        return list(zip(parameters, node.op.ndims_params, strict=True))

    def _apply_to_counts(self, node: Apply, states: list[State]) -> State:
        """Run an Op that only moves the elements of shapes on their masks."""
        if isinstance(getattr(node.op, "scalar_op", None), ps.Cast):
            return states[0]
        is_indexing = isinstance(node.op, subtensor.Subtensor) and not any(states[1:])
        is_moving = is_indexing or isinstance(node.op, basic.MakeVector | basic.Join | DimShuffle)
        if not is_moving or any(isinstance(state, Rows) for state in states):
            raise _MixedError
        inputs = [
            state.mask.astype(source.dtype) if isinstance(state, RowCount) else self._evaluator(source) * is_indexing
            for source, state in zip(node.inputs, states, strict=True)
        ]
        return _build_count(perform_node(node, inputs)[0] != 0)

    def _apply_dot(self, node: Apply, left: State, right: State) -> State:
        ndim = node.outputs[0].type.ndim
        if (left, right) in ((Rows(ndim - 2), None), (None, Rows(ndim - 1))):
            return left or right
        if (left, right) == (Rows(ndim - 1), Rows(ndim - 2)):
            return _build_sum(node)
        offset = self.align_rows([(source, 2) for source in node.inputs])
        return None if offset is None else Rows(ndim - 2 + offset)

    def _apply_indexing(self, entries: Sequence[Any], array: Variable, indices: Sequence[Variable]) -> State:
        """Either whole rows are kept, or the rows supply the indices. NumPy then shows where their axis goes."""
        state, row_offset = self.find_state(array), self.align_rows([(index, 0) for index in indices])
        if any(index.dtype == "bool" for index in indices):
            raise _MixedError
        if isinstance(state, Rows) and (
            row_offset is not None or entries[state.axis :][:1] not in ((), (slice(None),))
        ):
            raise _MixedError

        def build_probe(variable: Variable) -> np.ndarray:
            rows = self.find_state(variable)
            return np.zeros([PROBE_LENGTH if Rows(k) == rows else 1 for k in range(getattr(variable, "ndim", 0))], int)

        key = tuple(slice(None) if isinstance(entry, slice) else build_probe(indices[entry]) for entry in entries)
        return Rows(build_probe(array)[key].shape.index(PROBE_LENGTH))


def _apply_along_axes(node: Apply, state: State) -> State:
    """Ops with one input that act along some of its axes."""
    op = node.op
    if isinstance(state, Rows) and isinstance(op, DimShuffle) and state.axis in op.new_order:
        return Rows(op.new_order.index(state.axis))
    is_reduction = isinstance(op, CAReduce | Argmax)
    if isinstance(state, Rows) and (
        is_reduction or isinstance(op, special.Softmax | special.LogSoftmax | extra_ops.CumOp)
    ):
        ndim = node.inputs[0].type.ndim
        axes = np.arange(ndim) if op.axis is None else np.atleast_1d(op.axis) % ndim
        if state.axis not in axes:
            return Rows(state.axis - int(is_reduction * np.sum(axes < state.axis)))
        if isinstance(op, CAReduce) and isinstance(op.scalar_op, ps.Add | ps.AND):
            return _build_sum(node) if isinstance(op.scalar_op, ps.Add) else Reduced.CONJUNCTION
    raise _MixedError


def _apply_to_reduced(node: Apply, states: list[State]) -> State:
    """A sum stays one under linear operations, and a conjunction under further conjunctions."""
    op, scalar_op = node.op, getattr(node.op, "scalar_op", None)
    if set(map(type, states)) <= {Reduced, type(None)}:
        if Reduced.SUM not in states and (
            isinstance(scalar_op, ps.AND) or isinstance(op, basic.MakeVector | DimShuffle)
        ):
            return Reduced.CONJUNCTION
        is_additive = isinstance(op, DimShuffle) or isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg)
        is_scaled = isinstance(scalar_op, ps.Mul) or (isinstance(scalar_op, ps.TrueDiv) and states[1] is None)
        if is_additive and set(states) == {Reduced.SUM}:
            return Reduced.SUM
        if is_scaled and isinstance(op, Elemwise) and [state for state in states if state] == [Reduced.SUM]:
            return Reduced.SUM
    raise _MixedError(f"a sum over the rows, such as a mean, enters `{op}`")


def _apply_reshape(node: Apply, state: State, new_shape: State) -> State:
    """In row-major order, the first axis survives if the other axes hold as many elements as before."""
    old_tail, new_tail = node.inputs[0].type.shape[1:], node.outputs[0].type.shape[1:]
    is_counted = isinstance(new_shape, RowCount) and np.flatnonzero(new_shape.mask).tolist() == [0]
    has_equal_tails = new_shape is None and None not in old_tail + new_tail and np.prod(old_tail) == np.prod(new_tail)
    if isinstance(state, Rows) and state.axis == 0 and (is_counted or has_equal_tails):
        return state
    raise _MixedError


def _build_count(mask: Any) -> State:
    return RowCount(np.asarray(mask)) if np.any(mask) else None


def _is_custom(op: Any) -> bool:
    """Whether the density is the user's own, so that its signature does not show which elements it joins."""
    is_builtin = type(op).__module__.startswith(("pymc.", "pytensor.", "abc"))
    return not is_builtin or op.ndims_params is None or any(kind.__name__ in _CUSTOM_OPS for kind in type(op).__mro__)


def _build_sum(node: Apply) -> State:
    """A sum in a boolean type saturates, and one of floats in an integer type may truncate its total."""
    dtype = node.outputs[0].dtype
    if dtype == "bool" or not all(np.can_cast(source.dtype, dtype, "same_kind") for source in node.inputs):
        raise _MixedError(f"a sum over the rows has the type {dtype}")
    return Reduced.SUM


def _describe_variable(variable: Variable) -> str:
    while variable.name is None and variable.owner is not None and variable.owner.inputs:
        variable = variable.owner.inputs[0]
    return "an array" if variable.name is None else repr(variable.name)
