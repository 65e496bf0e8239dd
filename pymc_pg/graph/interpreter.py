"""Abstract interpretation of a graph. Every rule is exact, so the result proves the form of each variable."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.numeric import Evaluator, get_inner_graph, perform_node
from pymc_pg.graph.rules import find_rule
from pymc_pg.graph.rules.dtypes import convert_to_output_dtype
from pymc_pg.graph.scalars import ZERO, NodeArray, TapeBuilder, TapeFullError
from pymc_pg.graph.shapes import can_change_shape, check_broadcast, has_static_shapes
from pymc_pg.graph.values import InverseLinkValue, NoRuleError, UnknownValue, is_coefficient_free, is_constant
from pymc_pg.numerics.arrays import Ints

NO_INDICES = np.zeros(0, np.int64)
_OPERATION_NAMES = {
    "Abs": "an absolute value",
    "Add": "a sum of non-linear terms",
    "Clip": "a clip",
    "Exp": "an exponential",
    "Log": "a logarithm",
    "Mul": "a product",
    "Pow": "a power",
    "Sigmoid": "the sigmoid of a non-linear term",
    "Sub": "a difference of non-linear terms",
    "TrueDiv": "a division",
    **dict.fromkeys(["Erf", "Erfc", "Ndtr"], "the normal CDF"),
    **dict.fromkeys(["LT", "LE", "GT", "GE", "EQ", "NEQ"], "a comparison"),
    **dict.fromkeys(["Max", "Maximum"], "a maximum"),
    **dict.fromkeys(["Min", "Minimum"], "a minimum"),
}


class ExternalInput(NamedTuple):
    """A function of θ that only PyTensor can compute."""

    nodes: Ints  # consecutive inputs of the tape, in its shape
    cause: str


class Interpreter(Evaluator):
    """Gives each variable a symbolic value. `evaluator` evaluates the same graph at one point, for its shapes.

    A function of θ that the tape cannot express becomes an input of the tape, listed in `external_inputs`.
    """

    def __init__(self, tape: TapeBuilder, known: Mapping[Variable, Any], evaluator: Evaluator) -> None:
        super().__init__(known, evaluator.aliases)
        self.tape, self.evaluator = tape, evaluator
        self.external_inputs: dict[Variable, ExternalInput] = {}

    def as_input(self, variable: Variable, value: Any) -> Any:
        """`value`, or new inputs of the tape if it is an unknown function of θ alone."""
        if not (
            isinstance(value, UnknownValue)
            and is_coefficient_free(value)
            and value.has_fixed_shape
            and not value.is_random
        ):
            return value
        if variable not in self.external_inputs:
            shape, is_discrete = np.shape(self.evaluator(variable)), not variable.dtype.startswith("float")
            nodes = self.tape.add_inputs(shape, is_finite=False, is_discrete=is_discrete)
            self.external_inputs[variable] = ExternalInput(nodes, value.cause)
        nodes = self.external_inputs[variable].nodes
        return NodeArray(np.where(_mark_possible_entries(variable, nodes.shape), nodes, ZERO))

    def apply_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        if any(isinstance(source.type, RandomType) for source in node.inputs):  # it may draw inside a loop or a graph
            cause = "a random variable that is not part of the model, such as a minibatch"
            return [UnknownValue(cause, NO_INDICES, _has_fixed_shape(node, inputs), True)] * len(node.outputs)
        inputs = [self._mask_unused_input(node, k, inputs) for k in range(len(inputs))]
        if all(map(is_constant, inputs[:1] if isinstance(node.op, IfElse) else inputs)):
            return perform_node(node, inputs)
        if not all(map(is_coefficient_free, inputs)) and not any(map(_has_blocking_indices, inputs)):
            inputs = list(map(self.as_input, node.inputs, inputs, strict=False))
        if unknown := [value for value in inputs if isinstance(value, UnknownValue)]:
            return self._build_unknown(node, inputs, max(unknown, key=lambda value: value.is_random).cause, unknown)
        try:
            return self._apply_rule(node, inputs)
        except TapeFullError:
            return self._build_unknown(node, inputs, f"{_describe_operation(node)} on too many distinct values", inputs)
        except NoRuleError as error:
            simpler = list(map(_cancel_terms, inputs))
            if any(
                is_coefficient_free(new) and not is_coefficient_free(old)
                for new, old in zip(simpler, inputs, strict=True)
            ):
                return self.apply_node(node, simpler)
            return self._build_unknown(node, inputs, _describe_operation(node), error.blocking_values or inputs)

    def _apply_rule(self, node: Apply, inputs: list[Any]) -> list[Any]:
        op = node.op
        if (rule := find_rule(op)) is not None:
            if isinstance(op, Elemwise):
                check_broadcast(node, list(map(np.shape, inputs)))
            with np.errstate(all="ignore"):
                result = rule(self.tape, node, *inputs)
            return result if isinstance(result, list) else [convert_to_output_dtype(self.tape, node, inputs, result)]
        if (graph := get_inner_graph(node)) is None:
            raise NoRuleError
        evaluator = Evaluator(
            self.evaluator.known, {**self.aliases, **dict(zip(graph.inputs, node.inputs, strict=True))}
        )
        inner = Interpreter(self.tape, dict(zip(graph.inputs, inputs, strict=True)), evaluator)
        results = list(map(inner, graph.outputs))
        if inner.external_inputs:
            raise NoRuleError
        return results

    def _mask_unused_input(self, node: Apply, k: int, inputs: list[Any]) -> Any:
        """Input k, or zeros of its shape if its elements do not reach the output."""
        value, op = inputs[k], node.op
        kind = type(op.scalar_op) if isinstance(op, Elemwise) else type(op)
        if kind is ps.Switch and k > 0 and is_constant(inputs[0]):
            is_unused = not np.any(inputs[0]) if k == 1 else np.all(inputs[0])
        else:
            is_unused = k == 0 and kind in (Shape, Shape_i, ps.Second)
        if not is_unused or is_constant(value) or (isinstance(value, UnknownValue) and not value.has_fixed_shape):
            return value
        if isinstance(value, UnknownValue):
            value = self.evaluator(node.inputs[k])
        return np.broadcast_to(np.zeros((), node.inputs[k].dtype), np.shape(value))

    def _build_unknown(
        self, node: Apply, inputs: list[Any], cause: str, blocking_values: Sequence[Any]
    ) -> list[UnknownValue]:
        blocking_indices = find_blocking_coefficients(blocking_values)
        if not len(blocking_indices):
            blocking_indices = find_blocking_coefficients(inputs)
        is_random = any(isinstance(value, UnknownValue) and value.is_random for value in inputs)
        return [UnknownValue(cause, blocking_indices, _has_fixed_shape(node, inputs), is_random)] * len(node.outputs)


def _mark_possible_entries(variable: Variable, shape: tuple[int, ...]) -> Any:
    """Where a variable can be non-zero: in one triangle, if it is a Cholesky factor."""
    op = variable.owner and getattr(variable.owner.op, "core_op", variable.owner.op)
    if type(op) is not Cholesky:
        return True
    is_lower = np.tri(shape[-1], dtype=bool)
    return is_lower if op.lower else is_lower.T


def find_blocking_coefficients(values: Sequence[Any]) -> Ints:
    """Return the coefficients to move to θ when no rule covers these values together: as few as may suffice."""
    if unknown := [value.blocking_indices for value in values if _has_blocking_indices(value)]:
        return np.unique(np.concatenate(unknown))
    forms = [value for value in values if isinstance(value, LinearCombination)]
    candidates = [
        _list_used_coefficients(part) for value in values if isinstance(value, InverseLinkValue) for part in value.parts
    ]
    nonlinear_blocks = [blocks for form in forms for _, blocks in form.terms if not isinstance(blocks, np.ndarray)]
    candidates += [min(map(_list_used_coefficients, blocks), key=len) for blocks in nonlinear_blocks]
    return np.unique(np.concatenate([NO_INDICES, *(candidates or map(_list_used_coefficients, forms))]))


def _list_used_coefficients(form: LinearCombination) -> Ints:
    return (form.simplify_terms() if form.is_affine else form).list_coefficients()


def _has_blocking_indices(value: Any) -> bool:
    return isinstance(value, UnknownValue) and not is_coefficient_free(value)


def _cancel_terms(value: Any) -> Any:
    """Coefficients can cancel, as in the mean of a zero-sum vector."""
    if not (isinstance(value, LinearCombination) and value.is_affine):
        return value
    value = value.simplify_terms()
    return value.compute_offset().reshape(value.shape) if value.is_constant else value


def _has_fixed_shape(node: Apply, inputs: list[Any]) -> bool:
    """Whether the shapes of the outputs are the same at every point."""
    if any(isinstance(value, UnknownValue) and not value.has_fixed_shape for value in inputs):
        return has_static_shapes(node)
    return not can_change_shape(node, [not is_constant(value) for value in inputs])


def _describe_operation(node: Apply) -> str:
    name = type(getattr(node.op, "scalar_op", None) or getattr(node.op, "core_op", node.op)).__name__
    return _OPERATION_NAMES.get(name, f"`{name}`")
