"""The result of `diagnose`, and its text."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pymc_pg.diagnostics.directions import describe_direction

type Separation = Literal["none", "quasi-complete", "complete"]

MAX_LISTED_COUNT = 12
_SEPARATION_DESCRIPTIONS = {
    "none": "No direction of the coefficients improves the fit without limit.",
    "quasi-complete": "Some outcomes can be predicted perfectly, so no maximum-likelihood estimate exists.",
    "complete": "Every outcome can be predicted perfectly, so no maximum-likelihood estimate exists.",
}


@dataclass(frozen=True)
class Direction:
    """A combination of coefficients about which the outcomes say little or nothing.

    Attributes
    ----------
    steps : dict of str to float
        How far each coefficient moves, in its own units. The furthest moves by 1.
    prior_share : float
        The prior's share of the posterior's curvature along it, at the mode. It is 0 under a flat prior.
    condition_index : float or None
        Of the design, with columns of equal length: infinite if unidentified, and None for a separating direction.
    """

    steps: Mapping[str, float]
    prior_share: float
    condition_index: float | None = None

    def __str__(self) -> str:
        is_finite = self.condition_index is not None and math.isfinite(self.condition_index)
        index = f"condition index {self.condition_index:,.0f}; " if is_finite else ""
        return f"{describe_direction(self.steps)} ({index}{self.prior_share:.1%} of the curvature is the prior's)"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What the outcomes alone can and cannot determine. It prints as a report.

    Attributes
    ----------
    separation : {"none", "quasi-complete", "complete"}
    separating : Direction or None
        A direction along which the likelihood rises to its supremum.
    either_sign : list of str
        The coefficients in `infinite` whose sign another separating direction reverses.
    unidentified : list of Direction
        Directions along which the likelihood is constant.
    collinear : list of Direction
        Directions with a condition index above 30, the worst first.
    group_effects : list of str
        The variables that were held at their prior mean.
    improper : str or None
        Why the posterior is improper, if it is.
    notes : list of str
        What was left out.
    """

    separation: Separation
    separating: Direction | None
    either_sign: Sequence[str]
    unidentified: Sequence[Direction]
    collinear: Sequence[Direction]
    group_effects: Sequence[str]
    improper: str | None
    notes: Sequence[str]

    @property
    def infinite(self) -> dict[str, int]:
        """The coefficients whose maximum-likelihood estimate is infinite, each with its sign, 1 or -1."""
        steps = self.separating.steps if self.separating else {}
        return {label: 1 if step > 0 else -1 for label, step in steps.items()}

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(line, 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
            for line in self._format_lines()
        )

    def _format_lines(self) -> Iterator[str]:
        yield f"Separation: {self.separation}"
        yield f"  {_SEPARATION_DESCRIPTIONS[self.separation]}"
        if self.separating:
            yield f"  Direction: {self.separating}"
            remarks = dict.fromkeys(self.either_sign, " (either sign fits)")
            labels = sorted(self.infinite, key=remarks.__contains__)
            signs = {label: "+inf" if sign > 0 else "-inf" for label, sign in self.infinite.items()}
            yield from _format_list(
                "Infinite estimates", [f"{label}: {signs[label]}{remarks.get(label, '')}" for label in labels]
            )
        yield from _format_list("Unidentified directions", self.unidentified)
        yield from _format_list("Collinear directions", self.collinear)
        if self.group_effects:
            yield f"Group effects, held at their prior mean: {', '.join(self.group_effects)}"
        yield from self.notes
        if self.improper:
            yield self.improper


def _format_list(title: str, items: Sequence[object]) -> Iterator[str]:
    yield f"{title}: {len(items) or 'none'}"
    yield from (f"  {item}" for item in items[:MAX_LISTED_COUNT])
    if len(items) > MAX_LISTED_COUNT:
        yield f"  and {len(items) - MAX_LISTED_COUNT:,} more"
