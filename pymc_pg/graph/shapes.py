"""Which shapes PyTensor accepts, and which can differ between two values of the free variables."""

from collections.abc import Sequence

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import applys_between
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape

# The number of leading inputs that hold elements; the others are indices or lengths. None means all.
INDEXING_OPS: dict[type, int | None] = {
    DimShuffle: 1,
    subtensor.Subtensor: 1,
    subtensor.AdvancedSubtensor: 1,
    basic.Alloc: 1,
    basic.ExtractDiag: 1,
    basic.Split: 1,
    extra_ops.Repeat: 1,
    subtensor.IncSubtensor: 2,
    subtensor.AdvancedIncSubtensor: 2,
    basic.Join: None,
    basic.MakeVector: None,
}
# The shapes of their outputs follow from the shapes of their inputs.
_STRUCTURAL_OPS = (Elemwise, CAReduce, Dot, CheckAndRaise, TypeCastingOp, SpecifyShape, extra_ops.CumOp)


def can_change_shape(node: Apply, is_varying: Sequence[bool]) -> bool:
    """Whether the shape of an output can depend on the elements of the inputs for which `is_varying` is set."""
    op = node.op
    if not any(is_varying) or isinstance(op, _STRUCTURAL_OPS) or has_static_shapes(node):
        return False
    if isinstance(op, IfElse):
        return is_varying[0]
    operands = node.inputs[: INDEXING_OPS.get(type(op), int(type(op) is Reshape))]
    pairs = zip(node.inputs[len(operands) :], is_varying[len(operands) :], strict=True)
    if not any(flag and _can_be_length(node, source) for source, flag in pairs):
        return _reads_shape_from_floats(node)
    return not isinstance(op, OpFromGraph) or any(
        can_change_shape(inner, [True] * len(inner.inputs))
        for inner in applys_between(op.inner_inputs, op.inner_outputs)
    )


def has_static_shapes(node: Apply) -> bool:
    """Whether the types of all the outputs give all their lengths."""
    return all(None not in getattr(output.type, "shape", [None]) for output in node.outputs)


def _reads_shape_from_floats(node: Apply) -> bool:
    op = node.op
    if isinstance(op, OpFromGraph):
        return any(map(_reads_shape_from_floats, applys_between(op.inner_inputs, op.inner_outputs)))
    return isinstance(op, basic.ARange | basic.Nonzero | extra_ops.Unique | IfElse) or (
        isinstance(op, Scan) and op.info.as_while
    )


def _can_be_length(node: Apply, source: Variable) -> bool:
    """An integer can be a length or the end of a slice, unless it is an array of indices. A Boolean can be a mask."""
    kind = np.dtype(getattr(source.type, "dtype", object)).kind
    return kind != "f" and not (kind in "iu" and type(node.op).__name__.startswith("Advanced") and source.ndim > 0)


def check_broadcast(node: Apply, shapes: list[tuple[int, ...]]) -> None:
    """Raise where PyTensor would. It broadcasts only the axes that the graph declares to have length 1."""
    for axis in range(node.outputs[0].ndim):
        pairs = zip(node.inputs, shapes, strict=True)
        if len({shape[axis] for source, shape in pairs if source.type.shape[axis] != 1}) > 1:
            raise ValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
