"""The distribution of a random variable as an Op on plain tensors, also where `pymc.dims` wraps it."""

from typing import NamedTuple

from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.xtensor.rewriting.vectorization import lower_rv
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.vectorization import XRV


class Distribution(NamedTuple):
    """`rv` has the distribution's own Op and parameters. Its axis k is axis `axes[k]` of the model's variable."""

    rv: Variable
    axes: tuple[int, ...]
    is_wrapped: bool = False

    def align_value(self, value: Variable) -> Variable:
        """A variable of the type of the model's one, as a tensor with the axes of `rv`."""
        if not self.is_wrapped:
            return value
        return value.values if self.axes == tuple(sorted(self.axes)) else value.values.transpose(self.axes)


def unwrap_distribution(rv: Variable) -> Distribution:
    """The distribution of a variable of the model."""
    inner = rv
    while isinstance(inner.owner.op, Transpose):
        inner = inner.owner.inputs[0]
    if not isinstance(inner.owner.op, XRV):
        return Distribution(rv, tuple(range(rv.type.ndim)))
    tensor_rv = lower_rv.fn(None, inner.owner)[-1].owner.inputs[0]
    return Distribution(tensor_rv, tuple(map(rv.type.dims.index, inner.type.dims)), is_wrapped=True)


def is_default_transform(rv: Variable, transform: Transform) -> bool:
    """Whether PyMC itself chose `transform` for `rv`. Another may restrict it to a part of its support."""
    return transform is _default_transform(rv.owner.op, rv)
