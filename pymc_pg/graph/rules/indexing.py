"""Indexing Ops, branches and assertions. An indexing Op run on an array of indices gives each element's source."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor

from pymc_pg.graph.algebra import add, as_form, compute_logarithm, gather_elements, list_positions
from pymc_pg.graph.numeric import perform_node
from pymc_pg.graph.rules.elementwise import apply_scalar
from pymc_pg.graph.rules.registry import register_rule
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import NoRuleError, is_constant

# The output of each is its first input, or elements of that chosen by the other inputs.
IDENTITY_OPS = (
    "ViewOp",
    "DeepCopyOp",
    "SpecifyShape",
    "SpecifyAssumptions",
    "ScalarFromTensor",
    "TensorFromScalar",
    "ZeroGrad",
    "DisconnectedGrad",
)
MOVING_OPS = (
    "DimShuffle",
    "Reshape",
    "JoinDims",
    "SplitDims",
    "Subtensor",
    "AdvancedSubtensor",
    "AdvancedSubtensor1",
    "Alloc",
    "ExtractDiag",
    "Repeat",
    "Split",
)


def _require_constant(indices: Any) -> None:
    if varying := [index for index in indices if not is_constant(index)]:
        raise NoRuleError(varying)


@register_rule(*IDENTITY_OPS)
def _pass_through(tape: TapeBuilder, node: Apply, value: Any, *shape: Any) -> Any:
    return value


@register_rule(*MOVING_OPS)
def _move_elements(tape: TapeBuilder, node: Apply, value: Any, *indices: Any) -> list[Any]:
    _require_constant(indices)
    return [
        gather_elements(tape, [value], np.asarray(index, np.int64))
        for index in perform_node(node, [*list_positions([value]), *indices])
    ]


@register_rule("Join")
def _join_values(tape: TapeBuilder, node: Apply, *inputs: Any) -> Any:
    return gather_elements(tape, list(inputs), np.concatenate(list_positions(list(inputs)), axis=node.op.axis))


@register_rule("MakeVector")
def _make_vector(tape: TapeBuilder, node: Apply, *values: Any) -> Any:
    return gather_elements(tape, list(values), np.arange(len(values)))


@register_rule("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
def _write_elements(tape: TapeBuilder, node: Apply, base: Any, update: Any, *indices: Any) -> Any:
    _require_constant(indices)
    base_indices, update_indices = list_positions([base, update])
    if node.op.set_instead_of_inc:
        return gather_elements(
            tape, [base, update], np.asarray(perform_node(node, [base_indices, update_indices, *indices])[0], np.int64)
        )
    if getattr(node.op, "ignore_duplicates", False):
        raise NoRuleError
    # An increment writes to the elements that the indexing Op of the same name reads.
    index_op = getattr(subtensor, type(node.op).__name__.replace("Inc", ""))
    index_op = index_op(node.op.idx_list) if "idx_list" in index_op.__props__ else index_op()
    targets = np.asarray(
        perform_node(index_op.make_node(node.inputs[0], *node.inputs[2:]), [base_indices, *indices])[0]
    )
    return add(tape, base, as_form(update).broadcast_to(targets.shape).scatter_add(targets, base_indices.shape))


@register_rule("IfElse")
def _choose_branch(tape: TapeBuilder, node: Apply, condition: Any, *branches: Any) -> list[Any]:
    """The condition depends on θ. The interpreter itself chooses the branch for a constant one."""
    pairs = list(zip(branches[: len(node.outputs)], branches[len(node.outputs) :], strict=True))
    if any(np.shape(a) != np.shape(b) for a, b in pairs):
        raise NoRuleError
    return [apply_scalar(tape, ps.Switch, condition, a, b) for a, b in pairs]


@register_rule("CheckParameterValue")
def _check_parameters(tape: TapeBuilder, node: Apply, log_density: Any, *conditions: Any) -> Any:
    """PyMC turns a failed check into a log density of −∞."""
    for condition in conditions:
        if not is_constant(condition):
            log_density = add(tape, log_density, compute_logarithm(tape, condition))
        elif not np.all(condition):
            raise ValueError(f"a parameter fails the check {node.op.msg!r}")
    return log_density


@register_rule("Assert", "CheckAndRaise")
def _check_assertion(tape: TapeBuilder, node: Apply, value: Any, *conditions: Any) -> Any:
    _require_constant(conditions)
    if not all(map(np.all, conditions)):
        raise node.op.exc_type(node.op.msg)
    return value
