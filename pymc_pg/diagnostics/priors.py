"""Classify a model's priors by the distributions from which they are built."""

from collections.abc import Collection

from pymc.distributions.custom import CustomDistRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

FLAT = frozenset({"Flat", "HalfFlat"})
CUSTOM = "CustomDist"  # one that is given by its `logp`
UNNORMALIZED = FLAT | {"ICAR", CUSTOM}  # they may have infinite mass


def list_distributions(rv: Variable, named: Collection[Variable]) -> list[str]:
    """Return the name of the distribution of `rv`, and then those of the unnamed distributions that it contains.

    For example, a random walk contains the distributions of its start and its steps. The model's `named` variables
    are parameters of `rv`, and are not searched.
    """

    def list_children(variable: Variable) -> list[Variable]:
        node = variable.owner
        inner = [] if isinstance(node.op, RandomVariable) else [*node.inputs, *getattr(node.op, "inner_outputs", ())]
        return [child for child in inner if child.owner and child not in named]

    ops = [variable.owner.op for variable in walk([rv], list_children)]
    core_ops = [getattr(op, "core_op", op) for op in ops if isinstance(op, RNGConsumerOp)]  # unwraps `pymc.dims`
    return [CUSTOM if isinstance(op, CustomDistRV) else type(op).__name__.removesuffix("RV") for op in core_ops]
