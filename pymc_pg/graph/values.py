"""Abstract values of graph variables, other than constant arrays, `NodeArray` and `LinearCombination`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from pymc_pg.graph.forms import LinearCombination, stack_forms
from pymc_pg.graph.scalars import NodeArray
from pymc_pg.numerics.arrays import Ints


class NoRuleError(Exception):
    """No rule covers the inputs. The coefficients in `blocking_values` block it, and `cause` names the operation."""

    def __init__(self, blocking_values: Sequence[Any] = (), cause: str | None = None) -> None:
        self.blocking_values, self.cause = blocking_values, cause


@dataclass(frozen=True)
class InverseLinkValue:
    """A known non-linear function of affine forms, each of the same shape as the result."""

    parts: tuple[LinearCombination, ...]

    @classmethod
    def from_forms(cls, *parts: LinearCombination) -> Self:
        return cls(parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @staticmethod
    def invert_constant(constant: Any) -> Any:
        """The argument at which the function takes a constant value; not finite if there is none."""
        raise NoRuleError

    @classmethod
    def gather_elements(cls, values: Sequence[Any], index: Ints) -> Self:
        """Pick elements, by position, from values of this class and constants, laid end to end."""
        parts = [value.parts if type(value) is cls else cls._get_constant_parts(value) for value in values]
        return cls(tuple(stack_forms(forms).take(index) for forms in zip(*parts, strict=True)))

    @classmethod
    def _get_constant_parts(cls, value: Any) -> tuple[LinearCombination]:
        if not (
            is_constant(value) and np.isfinite(argument := cls.invert_constant(np.asarray(value, np.float64))).all()
        ):
            raise NoRuleError
        return (LinearCombination.from_constant(argument),)


class Exponential(InverseLinkValue):
    """exp(a)."""

    @staticmethod
    def invert_constant(constant: Any) -> Any:
        return np.log(constant)


class ExponentialSum(InverseLinkValue):
    """exp(a) + exp(b)."""


class Probability(InverseLinkValue):
    """1 / (1 + exp(−a))."""

    @staticmethod
    def invert_constant(constant: Any) -> Any:
        return special.logit(constant)


class NegatedProbability(InverseLinkValue):
    """−1 / (1 + exp(−a)), as met on the way to 1 − p."""


@dataclass(frozen=True)
class ClassFunction(InverseLinkValue):
    """A function of whole rows of one matrix of logits. Moving its elements moves `index` alone."""

    index: Ints  # for each element, a flat position in the matrix

    @classmethod
    def from_logits(cls, logits: LinearCombination, axes: tuple[int, ...]) -> Self:
        """With an element for each logit. The classes lie along `axes`."""
        last = range(-len(axes), 0)
        order = np.moveaxis(np.arange(logits.size).reshape(logits.shape), axes, last)
        class_count = int(np.prod(order.shape[order.ndim - len(axes) :]))
        if class_count < 2:
            raise NoRuleError
        index = np.moveaxis(np.arange(logits.size).reshape(order.shape), last, axes)
        return cls((logits.take(order.reshape(-1, class_count)),), index)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def class_count(self) -> int:
        return self.parts[0].shape[1]

    @classmethod
    def gather_elements(cls, values: Sequence[Any], index: Ints) -> Self:
        if any(type(value) is not cls or value.class_count != values[0].class_count for value in values):
            raise NoRuleError
        logits, class_count = stack_forms([value.parts[0] for value in values]), values[0].class_count
        starts = np.cumsum([0, *(value.parts[0].size for value in values[:-1])])
        positions = np.concatenate([start + value.index.ravel() for start, value in zip(starts, values, strict=True)])
        return cls((logits.reshape(logits.size // class_count, class_count),), np.asarray(positions[index]))


class Normalizer(ClassFunction):
    """Σ exp(a), over the row in which `index` lies."""


class LogNormalizer(ClassFunction):
    """log Σ exp(a), over the row in which `index` lies."""


class Simplex(ClassFunction):
    """softmax(a), at `index`."""

    def get_logits(self, axis: int = -1) -> LinearCombination:
        """The logits, if each line along `axis` holds every class of one row."""
        lines = np.sort(np.moveaxis(self.index, axis, -1))
        first = lines[..., :1] // self.class_count * self.class_count
        if lines.shape[-1] != self.class_count or (lines != first + np.arange(self.class_count)).any():
            raise NoRuleError([self])
        return self.parts[0].take(self.index)


class LogSimplex(ClassFunction):
    """log softmax(a), at `index`."""


@dataclass(frozen=True)
class UnknownValue:
    """A value that no rule covers. That does no harm unless its elements, not just its shape, are used."""

    cause: str
    blocking_indices: Ints  # the coefficients that block a rule; none if it depends on θ alone
    has_fixed_shape: bool
    is_random: bool = False  # it depends on a random variable that is not in the model


def is_constant(value: Any) -> bool:
    return not isinstance(value, NodeArray | LinearCombination | InverseLinkValue | UnknownValue)


def is_coefficient_free(value: Any) -> bool:
    """Whether a value is free of the coefficients."""
    if isinstance(value, UnknownValue):
        return not len(value.blocking_indices)
    return (
        value.is_coefficient_free if isinstance(value, LinearCombination) else not isinstance(value, InverseLinkValue)
    )
