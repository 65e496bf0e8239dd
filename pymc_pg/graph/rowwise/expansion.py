"""Expand a tensor of log densities into groups of rows, each with one elementwise expression.

Each variable gets a plan, which expands it for the flat index of the element that each row needs. Indexing and
broadcasting only change that index. Where rows take different branches of a switch on the data, or come from
different parts of a concatenation, they are split, so each group holds only its own branch.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import TypeCastingOp, ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor import basic, extra_ops, special
from pytensor.tensor import math as tensor_math
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_pg.graph.checks import iterate_conditions
from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.interpreter import Interpreter
from pymc_pg.graph.numeric import get_inner_graph, perform_node
from pymc_pg.graph.rowwise import functions
from pymc_pg.graph.rowwise.bounds import UNBOUNDED, Bounds
from pymc_pg.graph.rowwise.conversion import Converter
from pymc_pg.graph.rowwise.dependence import Dependence, DependenceAnalysis
from pymc_pg.graph.rowwise.expression import Expression, Factor, SplitRowsError, as_expression
from pymc_pg.graph.rowwise.idioms import match_idiom
from pymc_pg.graph.rowwise.leaves import LeafPlanner, plan_constant
from pymc_pg.graph.rowwise.operations import REDUCTIONS, SCALAR_FUNCTIONS
from pymc_pg.graph.rowwise.piecewise import is_nan_check, switch
from pymc_pg.graph.rowwise.walk import Index, Plan, Walk, compress_index, require_uniform
from pymc_pg.graph.scalars import NodeArray
from pymc_pg.graph.shapes import INDEXING_OPS, check_broadcast
from pymc_pg.graph.values import NoRuleError, UnknownValue, is_constant
from pymc_pg.numerics.arrays import Ints
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.numerics.tape import ONE, Operation

MAX_GROUP_COUNT = 400
MAX_UNROLLED_LENGTH = 64
MAX_UNROLLED_SCALAR_SUM = 8  # a longer sum of a whole tensor has rows for its summands


_IDENTITIES = (ViewOp, TypeCastingOp, SpecifyShape, Reshape, basic.ScalarFromTensor, basic.TensorFromScalar)


class RowGroup(NamedTuple):
    """Elements of one tensor that share an expression."""

    rows: Ints  # their flat positions
    expression: Expression


class Summands(NamedTuple):
    """The payload of a TOTAL: row i is the sum of the elements `members[line_index[i]]` of `variable`."""

    variable: Variable
    members: Ints
    line_index: Index


class RowExpander:
    """Expands the variables of one graph. `interpreter` must know the abstract value of each free variable."""

    def __init__(self, interpreter: Interpreter) -> None:
        seeds = {variable: value for variable, value in interpreter.known.items() if variable.owner is None}
        self.interpreter, self.tape = interpreter, interpreter.tape
        self.get_dependence = DependenceAnalysis(seeds, interpreter.aliases).get_dependence
        self._leaves = LeafPlanner(self.tape)
        self._shapes: dict[Variable, tuple[int, ...]] = {}
        self._plans: dict[Variable, Plan] = {}

    def expand_groups(self, variable: Variable, rows: Ints | None = None) -> list[RowGroup]:
        """Return the elements of `variable` at the flat positions `rows`, by default all of them."""
        pending, groups = [np.arange(self.get_size(variable)) if rows is None else rows], []
        while pending:
            if not len(rows := pending.pop()):
                continue
            try:
                with np.errstate(all="ignore"):
                    groups.append(
                        RowGroup(
                            rows,
                            Walk(self.tape, self.get_plan, self.get_shape).expand_elements(
                                variable, compress_index(rows)
                            ),
                        )
                    )
            except SplitRowsError as split:
                pending += [rows[split.labels == label] for label in np.unique(split.labels)[::-1]]
            except RecursionError:
                raise NoRuleError(cause="a graph that is too deep") from None
            if len(pending) + len(groups) > MAX_GROUP_COUNT:
                raise NoRuleError(cause=f"more than {MAX_GROUP_COUNT} different formulas for its rows")
        return groups

    def get_size(self, variable: Variable) -> int:
        return math.prod(self.get_shape(variable))

    def get_shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the shape, evaluating as little of the graph as possible. Raise `NoRuleError` if it can vary."""
        if variable not in self._shapes:
            node, static = variable.owner, variable.type.shape if variable.type.ndim else ()
            if None not in static:
                self._shapes[variable] = static
            elif node and variable not in self.interpreter.aliases and isinstance(node.op, Elemwise | CheckAndRaise):
                shapes = list(map(self.get_shape, node.inputs))
                if isinstance(node.op, Elemwise):
                    check_broadcast(node, shapes)
                self._shapes[variable] = np.broadcast_shapes(*shapes)
            else:
                self._require_fixed_shape(variable)
                self._shapes[variable] = np.shape(self.interpreter.evaluator(variable))
        return self._shapes[variable]

    def _require_fixed_shape(self, variable: Variable) -> None:
        if Dependence.VARYING_SHAPE in self.get_dependence(variable):
            value = self.interpreter(variable)
            if isinstance(value, UnknownValue) and not value.has_fixed_shape:
                raise NoRuleError([value], value.cause)

    def get_plan(self, variable: Variable) -> Plan:
        """Return the function that expands `variable` for any rows."""
        if variable not in self._plans:
            self._plans[variable] = self._build_plan(variable)
        return self._plans[variable]

    def _build_plan(self, variable: Variable) -> Plan:
        dependence, node = self.get_dependence(variable), variable.owner
        if not dependence & Dependence.PARAMETERS:
            return plan_constant(self.interpreter.evaluator(variable))
        is_alias = variable in self.interpreter.aliases
        is_elementwise = node is not None and not is_alias and _is_elementwise(node)
        if not (is_elementwise or Dependence.NONLINEAR in dependence) and (plan := self._plan_leaf(variable)):
            return plan
        if is_alias:
            return self._plan_identity(self.interpreter.aliases[variable])
        plan = self._plan_node(variable)
        if plan is not None and variable.dtype not in ("float64", "float32", "bool"):
            plan = partial(_check_integer_range, plan, variable)
        plan = plan or self._plan_leaf(variable) or self._plan_total(variable)
        if plan is None:
            value = self.interpreter(variable)
            raise NoRuleError([value], getattr(value, "cause", None))
        return plan

    def _plan_identity(self, source: Variable) -> Plan:
        return lambda walk, index: walk.expand_elements(source, index)

    def _plan_leaf(self, variable: Variable) -> Plan | None:
        """Plan a variable as the interpreter reads it."""
        value = self.interpreter(variable)
        if not self._can_expand(variable, value):
            value = self.interpreter.as_input(variable, value)
        return self._leaves.plan_value(value)

    def _can_expand(self, variable: Variable, value: Any) -> bool:
        """Whether an unknown function of θ and long data is better expanded than left to PyTensor."""
        dependence = self.get_dependence(variable)
        return (
            Dependence.ROW_DATA in dependence
            and not isinstance(value, NodeArray | LinearCombination)
            and bool(variable in self.interpreter.aliases or (variable.owner and self._plan_node(variable)))
        )

    def _plan_node(self, variable: Variable) -> Plan | None:
        node, op = variable.owner, variable.owner.op
        if isinstance(op, Elemwise):
            return self._plan_elemwise(variable)
        if type(op) is special.LogAddExp:
            return self._plan_function(variable, functions.log_add_exp, node.inputs)
        if type(op) is CheckParameterValue:
            return self._plan_check(node)
        if type(op) in (Assert, CheckAndRaise) and self._are_constant(node.inputs[1:]):
            perform_node(node, [np.zeros(()), *map(self.interpreter.evaluator, node.inputs[1:])])
            return self._plan_identity(node.inputs[0])
        if _keeps_order(node) and self._are_constant(node.inputs[1:]):
            return self._plan_identity(node.inputs[0])
        if type(op) in INDEXING_OPS:
            return self._plan_indexing(variable)
        if type(op) in REDUCTIONS:
            return self._plan_reduction(variable)
        if type(op) in (special.Softmax, special.LogSoftmax, extra_ops.CumOp):
            return self._plan_along_axis(variable)
        if type(op) is tensor_math.Dot and variable.dtype.startswith("float"):
            left, right = node.inputs
            if self.get_shape(left)[-1] > MAX_UNROLLED_LENGTH and isinstance(
                self.interpreter(variable), LinearCombination
            ):
                return None
            return self._plan_identity((left[:, None, :] * right.T[None, :, :]).sum(axis=-1))
        if (graph := get_inner_graph(node)) is not None:
            replacements = dict(zip(graph.inputs, node.inputs, strict=True))
            return self._plan_identity(clone_replace(graph.outputs[variable.index], replacements, rebuild_strict=False))
        return None

    def _are_constant(self, variables: Sequence[Variable]) -> bool:
        return not any(self.get_dependence(variable) & Dependence.PARAMETERS for variable in variables)

    def _plan_function(
        self, variable: Variable, function: Callable[..., Expression], inputs: Sequence[Variable]
    ) -> Plan | None:
        target = self.get_shape(variable)
        return lambda walk, index: function(*[walk.expand_broadcast(source, target, index) for source in inputs])

    def _plan_elemwise(self, variable: Variable) -> Plan | None:
        node, target = variable.owner, self.get_shape(variable)
        kind, dtype = type(node.op.scalar_op), np.dtype(variable.dtype)
        if (idiom := match_idiom(variable)) is not None:
            return self._plan_function(variable, *idiom)
        if kind is ps.Switch:
            return lambda walk, index: walk.expand_switch(node, target, index)
        if kind in (ps.Second, ps.Identity, ps.Cast):
            is_exact = dtype.kind == "f" or np.can_cast(node.inputs[-1].dtype, dtype)
            return self._plan_function(variable, lambda value: value, node.inputs[-1:]) if is_exact else None
        if kind in (ps.AND, ps.OR, ps.XOR, ps.Invert) and dtype.kind != "b":
            return None
        if kind is ps.Pow and dtype.kind != "f":
            return None
        function = SCALAR_FUNCTIONS.get(kind)
        if kind in (ps.Add, ps.OR, ps.AND) and dtype.kind == "b":
            function = REDUCTIONS[tensor_math.All if kind is ps.AND else tensor_math.Any]
        return function and self._plan_function(variable, function, node.inputs)

    def _plan_indexing(self, variable: Variable) -> Plan | None:
        """Running the Op on arrays of positions shows where each element comes from."""
        node = variable.owner
        sources = node.inputs[: INDEXING_OPS[type(node.op)]]
        if not (self._are_constant(node.inputs[len(sources) :]) and getattr(node.op, "set_instead_of_inc", True)):
            return None
        starts = np.cumsum([0, *map(self.get_size, sources)])
        positions = [np.arange(*starts[k : k + 2]).reshape(self.get_shape(source)) for k, source in enumerate(sources)]
        if type(node.op) is basic.Join:
            origins = np.concatenate(positions, axis=node.op.axis)
        else:
            indices = map(self.interpreter.evaluator, node.inputs[len(sources) :])
            origins = perform_node(node, [*positions, *indices])[variable.index]
        origins = np.asarray(origins, np.int64).ravel()

        def run_plan(walk: Walk, index: Index) -> Expression:
            origin = compress_index(origins[index])
            part = require_uniform(np.searchsorted(starts, origin, side="right") - 1) if len(sources) > 1 else 0
            return walk.expand_elements(sources[part], origin - int(starts[part]) if part else origin)

        return run_plan

    def _list_members(self, variable: Variable) -> Ints:
        """Return the flat positions of the input that each line along the Op's axes holds."""
        source, axis = variable.owner.inputs[0], variable.owner.op.axis
        positions = np.arange(self.get_size(source)).reshape(self.get_shape(source))
        axes = tuple(range(positions.ndim)) if axis is None or not positions.ndim else tuple(np.atleast_1d(axis))
        moved = np.moveaxis(positions, axes, range(-len(axes), 0))
        kept = positions.ndim - len(axes)
        return moved.reshape(math.prod(moved.shape[:kept]), math.prod(moved.shape[kept:]))

    def _plan_reduction(self, variable: Variable) -> Plan | None:
        kind, source, members = type(variable.owner.op), variable.owner.inputs[0], self._list_members(variable)
        is_total = kind is tensor_math.Sum and len(members) == 1
        if not 0 < members.shape[1] <= (MAX_UNROLLED_SCALAR_SUM if is_total else MAX_UNROLLED_LENGTH):
            return None
        is_logical = kind in (tensor_math.All, tensor_math.Any)
        accumulator = getattr(variable.owner.op, "acc_dtype", None) or variable.dtype
        if is_logical != (variable.dtype == "bool") or not np.can_cast(source.dtype, accumulator):
            return None
        if not np.can_cast(source.dtype, variable.dtype):
            return None

        def run_plan(walk: Walk, index: Index) -> Expression:
            walk.sum_depth += kind is tensor_math.Sum
            values = [walk.expand_elements(source, compress_index(column)) for column in members[index].T]
            walk.sum_depth -= kind is tensor_math.Sum
            return REDUCTIONS[kind](*values)

        return run_plan

    def _plan_total(self, variable: Variable) -> Plan | None:
        op = variable.owner.op
        if type(op) is not tensor_math.Sum or not {variable.dtype, op.acc_dtype} <= {"float64", "float32", None}:
            return None
        source, members = variable.owner.inputs[0], self._list_members(variable)
        return lambda walk, index: Expression.from_factor(
            Factor(RowOperation.TOTAL, (), UNBOUNDED._replace(is_finite=False), Summands(source, members, index))
        )

    def _plan_along_axis(self, variable: Variable) -> Plan | None:
        op, source, members = variable.owner.op, variable.owner.inputs[0], self._list_members(variable)
        if members.shape[1] > MAX_UNROLLED_LENGTH or not variable.dtype.startswith("float"):
            return None
        lines, ranks = np.divmod(np.argsort(members.ravel()), members.shape[1])

        def run_plan(walk: Walk, index: Index) -> Expression:
            rank, columns = require_uniform(ranks[index]), members[lines[index]].T
            if type(op) is extra_ops.CumOp:
                values = (walk.expand_elements(source, compress_index(column)) for column in columns[: rank + 1])
                return reduce(operator.add if op.mode == "add" else operator.mul, values)
            logits = [walk.expand_elements(source, compress_index(column)) for column in columns]
            result = functions.log_softmax(logits.pop(rank), *logits)
            return functions.exp(result) if type(op) is special.Softmax else result

        return run_plan

    def _plan_check(self, node: Apply) -> Plan | None:
        """If a condition fails in any element, PyMC gives −∞ in all elements."""
        source, node_id, constraints = node.inputs[0], ONE, []
        for condition in iterate_conditions(node.inputs[1:]):
            for rows, expression in self._expand_condition(condition):
                if expression.constant is not None:
                    if not np.all(expression.constant):
                        raise ValueError(f"a parameter fails the check {node.op.msg!r}")
                elif is_nan_check(expression):
                    continue  # a NaN parameter makes the density itself NaN
                elif expression.is_predictor_free:
                    for flag in np.unique(Converter(self.tape, len(rows)).to_nodes(expression)).tolist():
                        node_id = self.tape.add_node(Operation.MULTIPLY, node_id, flag)
                else:
                    constraints.append(RowGroup(rows, expression))
        if node_id == ONE and not constraints:
            return self._plan_identity(source)

        def run_plan(walk: Walk, index: Index) -> Expression:
            result = walk.expand_elements(source, index)
            if constraints:
                flag = Factor(RowOperation.CONSTRAINT, (), Bounds(0.0, 1.0, False, True), constraints)
                result = switch(Expression.from_factor(flag), result, functions.NEGATIVE_INFINITY)
            if node_id != ONE:
                is_valid = walk.get_leaf(RowOperation.PARAMETER, None, node_id)
                result = switch(is_valid, result, functions.NEGATIVE_INFINITY)
            return result

        return run_plan

    def _expand_condition(self, condition: Variable) -> list[RowGroup]:
        """The interpreter proves that a softmax sums to 1, which the expressions of its classes do not show."""
        if Dependence.SOFTMAX in self.get_dependence(condition) and is_constant(value := self.interpreter(condition)):
            return [RowGroup(np.arange(1), as_expression(np.all(value)))]
        return self.expand_groups(condition)


def _check_integer_range(plan: Plan, variable: Variable, walk: Walk, index: Index) -> Expression:
    """Expressions are exact, and integers wrap around. Discrete variables are taken not to overflow 64 bits."""
    expression, dtype = plan(walk, index), np.dtype(variable.dtype)
    if dtype == np.int64 and expression.is_predictor_free:
        return expression
    lower, upper, *_ = expression.bounds
    if dtype.kind == "f" or np.min(lower) < np.iinfo(dtype).min or np.max(upper) > np.iinfo(dtype).max:
        raise NoRuleError(cause=f"arithmetic in {dtype}")
    return expression


def _keeps_order(node: Apply) -> bool:
    """Whether the output has the elements of the first input, in the same flat order."""
    if type(node.op) is DimShuffle:
        return list(node.op.shuffle) == sorted(node.op.shuffle)
    return isinstance(node.op, _IDENTITIES) and type(node.op).__module__.startswith("pytensor.")


def _is_elementwise(node: Apply) -> bool:
    """Whether expanding the node cannot split the rows of an affine function."""
    if isinstance(node.op, Elemwise):
        return not isinstance(node.op.scalar_op, ps.Switch)
    return _keeps_order(node) or INDEXING_OPS.get(type(node.op)) == 1
