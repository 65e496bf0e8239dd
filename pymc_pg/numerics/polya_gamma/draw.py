"""The public sampler, which checks and broadcasts its arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_pg.numerics.polya_gamma.dispatch import fill_polya_gamma


def draw_polya_gamma(
    b: ArrayLike, z: ArrayLike, size: int | Sequence[int] | None = None, rng: Any = None
) -> np.ndarray | float:
    """Draw from the Pólya-Gamma distribution PG(b, z).

    PG(b, z) is the law of Σₖ gₖ / (2π²(k − ½)² + z²/2) over k = 1, 2, ..., where the gₖ are independent
    Gamma(b, 1) variables. Its mean is b tanh(z/2) / 2z.

    Parameters
    ----------
    b : array_like
        The shape: finite and not negative, whole or fractional. A shape of 0 gives 0.
    z : array_like
        The tilt: any finite number. Its sign makes no difference.
    size : int or tuple of int, optional
        The shape of the result, to which `b` and `z` must broadcast. By default, their broadcast shape.
    rng : int, numpy.random.Generator or None, optional
        Anything that `numpy.random.default_rng` takes. A generator is advanced.

    Returns
    -------
    numpy.ndarray or float
        Draws in double precision: a float if `b` and `z` are scalars and `size` is None.

    Raises
    ------
    ValueError
        If `b` or `z` is not real and finite, if `b` is negative, or if the shapes do not broadcast.

    Notes
    -----
    Draws are exact for b < 5 and ``abs(z)`` < 18. Elsewhere they are within 1e-6 of PG(b, z) in
    Kolmogorov distance. The cost of a draw stays bounded as b grows.

    References
    ----------
    Polson, Scott and Windle (2013). Bayesian inference for logistic models using Pólya-Gamma latent
    variables. Journal of the American Statistical Association 108, 1339–1349.

    Examples
    --------
    >>> draw_polya_gamma([1, 2.5, 40], 0.7, size=(1000, 3), rng=1).shape
    (1000, 3)
    """
    shapes, tilts = _as_finite("b", b), _as_finite("z", z)
    if (shapes < 0).any():
        raise ValueError(f"b must not be negative, but it holds {shapes.min()}.")
    out = np.empty(_compute_result_shape(shapes, tilts, size))
    fill_polya_gamma(
        out.reshape(-1),
        _flatten_array(shapes, shapes.shape if shapes.size == 1 else out.shape),
        _flatten_array(tilts, out.shape),
        int(np.random.default_rng(rng).integers(2**63)),
    )
    return float(out) if size is None and out.ndim == 0 else out


def _as_finite(name: str, values: ArrayLike) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} must have no masked values.")
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        array = array.astype(np.float64, copy=False)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a real number or an array of them: {error}") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but it holds {array[~np.isfinite(array)][0]}.")
    return array


def _compute_result_shape(shapes: np.ndarray, tilts: np.ndarray, size: int | Sequence[int] | None) -> tuple[int, ...]:
    given = f"b of shape {shapes.shape} and z of shape {tilts.shape}"
    try:
        common = np.broadcast(shapes, tilts).shape
    except ValueError:
        raise ValueError(f"{given} do not broadcast together.") from None
    if size is None:
        return common
    try:
        return np.broadcast_to(np.broadcast_to(0, common), size).shape
    except TypeError, ValueError:
        raise ValueError(f"{given} do not broadcast to size={size!r}.") from None


def _flatten_array(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast and flatten. A read-only or unaligned array is copied, or numba would compile again."""
    if array.shape != shape:
        array = np.broadcast_to(array, shape)
    return array.reshape(-1) if array.flags.carray else array.flatten()
