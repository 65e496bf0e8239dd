"""Random variates for compiled code, from Chris Doty-Humphrey's SFC64 generator."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_pg.runtime.abi import Floats, Struct, to_numba_type
from pymc_pg.runtime.jit import compile_cached, compile_inline, embed_constant

WARM_UP = 18  # outputs to discard, after which seeds that differ in one bit share nothing


class RngState(Struct):
    """The four words of SFC64. `seed_rng` initializes them."""

    a: int = 0
    b: int = 0
    c: int = 0
    counter: int = 0


@intrinsic
def reserve_rng(typing_context: Any) -> Any:
    """Return an `RngState` on the caller's stack, which stays in registers if every use is inlined."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = cgutils.alloca_once(builder, context.get_value_type(types.uint64), size=4)
        return builder.bitcast(words, cgutils.voidptr_t)

    return to_numba_type(RngState)(), generate_code


@intrinsic
def draw_bits(typing_context: Any, rng: Any) -> Any:
    """Return 64 random bits as a signed integer. numba's own arithmetic lacks a wrapping, logical shift."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = context.get_value_type(types.uint64)
        slots = [builder.gep(builder.bitcast(arguments[0], word.as_pointer()), [word(index)]) for index in range(4)]
        a, b, c, counter = (builder.load(slot) for slot in slots)
        output = builder.add(builder.add(a, b), counter)
        rotated = builder.or_(builder.shl(c, word(24)), builder.lshr(c, word(40)))
        builder.store(builder.xor(b, builder.lshr(b, word(11))), slots[0])
        builder.store(builder.add(c, builder.shl(c, word(3))), slots[1])
        builder.store(builder.add(rotated, output), slots[2])
        builder.store(builder.add(counter, word(1)), slots[3])
        return output

    return types.int64(to_numba_type(RngState)), generate_code


@compile_inline
def seed_rng(rng: RngState, seed: int) -> None:
    rng.a, rng.b, rng.c, rng.counter = seed, seed, seed, 1
    for _ in range(WARM_UP):
        draw_bits(rng)


def create_rng(generator: np.random.Generator) -> RngState:
    """Return a state drawn from `generator`. Its words are already random, so it needs no warm-up."""
    a, b, c = generator.integers(-(2**63), 2**63, 3).tolist()
    return RngState(a=a, b=b, c=c, counter=1)


@compile_inline
def draw_uniform(rng: RngState) -> float:
    """Draw from the open interval (0, 1)."""
    return ((draw_bits(rng) & (2**53 - 1)) | 1) * 2.0**-53


_LAYERS = 256
_TAIL = 3.6541528853610088  # with the tail starting here, 256 layers of equal area end at the mode


def build_ziggurat() -> np.ndarray:
    """Return the half-width and the floor of each layer under exp(−x²/2), from the bottom up."""
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    layers = [(area / height, 0.0)]
    for _ in range(1, _LAYERS):
        width = math.sqrt(-2 * math.log(height))
        layers.append((width, height))
        height += area / width
    return np.array([*layers, (0.0, 1.0)])


_get_ziggurat = embed_constant(build_ziggurat)


@compile_cached
def draw_normal(rng: RngState) -> float:
    """Draw a standard normal by the ziggurat of Marsaglia and Tsang (2000)."""
    layers = _get_ziggurat()
    while True:
        bits = draw_bits(rng)
        layer = bits & (_LAYERS - 1)
        x = (bits >> 11) * 2.0**-52 * layers[layer, 0]
        if abs(x) < layers[layer + 1, 0]:
            return x
        if layer == 0:
            break
        floor, ceiling = layers[layer, 1], layers[layer + 1, 1]
        if floor + draw_uniform(rng) * (ceiling - floor) < math.exp(-0.5 * x * x):
            return x
    while True:
        beyond = math.sqrt(_TAIL * _TAIL - 2.0 * math.log(draw_uniform(rng)))
        if draw_uniform(rng) * beyond < _TAIL:
            return math.copysign(beyond, x)


@compile_cached
def draw_relative_gamma(rng: RngState, shape: float) -> float:
    """Draw a gamma of mean 1 and shape at least 1, as the cube of a normal (Marsaglia and Tsang 2000).

    With d = shape − 1/3, the log of the acceptance probability is 3d (log(1 + y) − y + y²/2 − y³/3).
    Bounding that by its next term gives a squeeze that tightens as the shape grows.
    """
    spread = 1.0 / math.sqrt(9.0 * shape - 3.0)
    while True:
        x = draw_normal(rng)
        y = spread * x
        root = 1.0 + y
        u = draw_uniform(rng)
        shortfall = x * x * y * y / 12.0
        if (shortfall < 1.0 - u and shortfall < (1.0 - u) * root) or (
            root > 0.0 and math.log(u) < (3.0 * shape - 1.0) * (math.log1p(y) - y + y * y * (0.5 - y / 3.0))
        ):
            return (1.0 - 1.0 / (3.0 * shape)) * root * root * root


@compile_cached
def draw_relative_inverse_gaussian(rng: RngState, shape: float) -> float:
    """Draw an inverse Gaussian of mean 1 (Michael, Schucany and Haas 1976).

    The two roots are reciprocals. The larger is computed first, because it suffers no cancellation.
    """
    x = draw_normal(rng)
    half_square = 0.5 * x * x / shape
    larger = 1.0 + half_square + math.sqrt(half_square * (half_square + 2.0))
    smaller = 1.0 / larger
    return smaller if draw_uniform(rng) * (1.0 + smaller) <= 1.0 else larger


@compile_cached
def draw_gamma(rng: RngState, shape: float) -> float:
    """Draw a gamma variate of rate 1, for any finite, positive `shape`."""
    if not 0 < shape < math.inf:
        return math.nan
    if shape >= 1:
        return shape * draw_relative_gamma(rng, shape)
    return (shape + 1) * draw_relative_gamma(rng, shape + 1) * draw_uniform(rng) ** (1 / shape)


@compile_cached
def fill_normal(rng: RngState, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = draw_normal(rng)
