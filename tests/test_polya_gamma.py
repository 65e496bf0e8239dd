"""The Pólya-Gamma draws: their law by Monte Carlo, and each method's bounds by arithmetic."""

import numba
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polyagamma import random_polyagamma
from scipy import special, stats

from pymc_pg.numerics import random
from pymc_pg.numerics.polya_gamma import (
    cumulants,
    draw_polya_gamma,
    envelope_table,
    fill_polya_gamma,
    fraction,
    large,
    unit_shape,
)

SHAPES = [0.01, 0.3, 0.99, 1, 1.2, 2, 3, 4.7, 5, 8.5, 15.9, 16, 50, 500, 1e6]
TILTS = [0, 0.199, 1.5, -4, 7.3, 11, 17.99, 18, 39.9, 40, -200, 1e4]
MAX_ERRORS = 4.5  # Monte Carlo standard errors
MIN_P_VALUE = 1e-4


def create_rng(*values):
    return np.random.default_rng(np.array(values, dtype=float).view(np.uint64))


def fill_draws(b, z, seed=0):
    out = np.empty(len(z))
    fill_polya_gamma(out, np.array(b, dtype=float), np.array(z, dtype=float), seed)
    return out


def compute_exact_mean(b, z):
    z = np.maximum(np.abs(z), 1e-100)
    return b * np.tanh(z / 2) / 2 / z


def compute_exact_cumulant(order, b, z):
    """Sum the defining series, for an order of 2 or more."""
    rates = 2 * np.pi**2 * (np.arange(2000 + 30 * int(abs(z))) + 0.5) ** 2 + z**2 / 2
    return b * special.factorial(order - 1) * np.sum(rates**-order)


def log_laplace(t, b, z):
    """Return log E exp(−tω) = b log(cosh(z/2) / cosh(√(z² + 2t)/2)), without cancellation or overflow."""
    z = abs(z)
    gap = 2 * t / (z + np.sqrt(z * z + 2 * t))
    return -b * (gap / 2 + special.log1p(special.expit(-z) * special.expm1(-gap)))


def compute_exact_cdf(x, b, z):
    """Sum first-passage laws for small b; invert the characteristic function where they would cancel."""
    z, x = abs(z), x[:, None]
    if b < 5:
        n = np.arange(80)
        level, drift = (n + b / 2) / np.sqrt(x), z * np.sqrt(x)
        early = special.log_ndtr(drift - level) - n * z
        late = special.log_ndtr(-drift - level) + (n + b) * z
        weights = (-1.0) ** n * special.poch(b, n) / special.factorial(n)
        return (1 + np.exp(-z)) ** b * (np.exp(early) + np.exp(late)) @ weights
    index = np.arange(1000) + 0.5
    t = 0.1 * index / np.sqrt(compute_exact_cumulant(2, b, z))
    return 0.5 - np.exp(log_laplace(-1j * t, b, z) - 1j * t * x).imag @ (1 / index) / np.pi


def compute_unit_density(x, z):
    """Sum the series in exp(−1/x) where it converges quickly, and the one in exp(−x) elsewhere."""
    left = right = 0.0
    for n in range(8):
        odd = 2 * n + 1
        left += (-1) ** n * odd * np.exp(-(odd**2) / (8 * x)) / np.sqrt(2 * np.pi * x**3)
        right += (-1) ** n * odd * 2 * np.pi * np.exp(-((odd * np.pi) ** 2) * x / 2)
    return np.cosh(z / 2) * np.exp(-z * z * x / 2) * np.where(x < 0.3, left, right)


def compute_binned_p_value(draws, edges, cdf):
    counts = np.diff(np.searchsorted(np.sort(draws), edges), prepend=0, append=len(draws))
    return stats.chisquare(counts, len(draws) * np.diff(cdf, prepend=0, append=1)).pvalue


def choose_levels(count):
    """Return probabilities that cut the bulk evenly, and each tail down to about 50 draws in `count`."""
    tail = np.geomspace(50 / count, 0.005, 6)
    return np.concatenate([tail, np.linspace(0.01, 0.99, 99), 1 - tail[::-1]])


# The law of the draws


@pytest.mark.parametrize("b", SHAPES)
def test_moments_and_laplace_transform(b):
    count = 1_000_000
    for z in TILTS:
        draws = draw_polya_gamma(b, z, count, create_rng(b, z))
        k2, k3, k4, k6 = (compute_exact_cumulant(order, b, z) for order in (2, 3, 4, 6))
        centered = draws - compute_exact_mean(b, z)
        squares = centered * centered
        errors = {
            "mean": centered.mean() / np.sqrt(k2),
            "variance": (squares.mean() - k2) / np.sqrt(k4 + 2 * k2**2),
            "skew": (np.mean(centered * (squares - 3 * k2)) - k3) / np.sqrt(k6 + 9 * k4 * k2 + 9 * k3**2 + 6 * k2**3),
        }
        for t in np.array([0.3, 1.0]) / np.sqrt(k2):
            expected = log_laplace(t, b, z)
            variance = np.expm1(log_laplace(2 * t, b, z) - 2 * expected)
            errors[f"transform at {t}"] = (np.exp(-t * draws - expected).mean() - 1) / np.sqrt(variance)
        for name, error in errors.items():
            assert abs(error) * np.sqrt(count) < MAX_ERRORS, (name, z)


@pytest.mark.parametrize("b", [1e-6, *SHAPES, 1e9, 1e12])
def test_distribution_function(b):
    for z in [0, 2.3, 10.5, 25, 60]:
        rng = create_rng(b, z, 1)
        edges = np.quantile(draw_polya_gamma(b, z, 200_000, rng), choose_levels(200_000))
        draws = draw_polya_gamma(b, z, 500_000, rng)
        assert compute_binned_p_value(draws, edges, compute_exact_cdf(edges, b, z)) > MIN_P_VALUE, z


@pytest.mark.parametrize("z", [0, 1.39, 6.19, 17.99])
def test_unit_shape_in_the_far_tails(z):
    rng = create_rng(z, 2)
    edges = np.quantile(draw_polya_gamma(1, z, 2_000_000, rng), choose_levels(2_000_000))
    draws = draw_polya_gamma(1, z, 10_000_000, rng)
    assert compute_binned_p_value(draws, edges, compute_exact_cdf(edges, 1, z)) > MIN_P_VALUE


@pytest.mark.parametrize(("b", "z"), [(1, 0.7), (1, 30), (3, 1.5), (7, 3)])
def test_agrees_with_devroye_draws(b, z):
    rng = create_rng(b, z, 3)
    reference = random_polyagamma(b, z, size=100_000, method="devroye", random_state=rng)
    assert stats.ks_2samp(draw_polya_gamma(b, z, 100_000, rng), reference).pvalue > MIN_P_VALUE


def test_rows_with_their_own_parameters_are_unbiased_and_uncorrelated():
    rng = np.random.default_rng(4)
    b = rng.choice([1, 1, 1, 0.5, 2, 3.2, 9.2, 300], 3_000_000)
    z = rng.uniform(-45, 45, len(b))
    variance = b * (np.sinh(z) - z) / (4 * z**3 * np.cosh(z / 2) ** 2)
    scores = (fill_draws(b, z) - compute_exact_mean(b, z)) / np.sqrt(variance)
    assert abs(scores.sum()) < MAX_ERRORS * np.sqrt(len(b))
    assert abs(scores[1:] @ scores[:-1]) < MAX_ERRORS * np.sqrt(len(b))


# The bounds on which each method rests


def test_strips_lie_between_their_squeezes_and_hats():
    edges = envelope_table.build_edges().astype(float)[:, :-1, None]
    widths, z = np.diff(edges, axis=1), envelope_table.TILTS[:, None, None]
    x = edges[:, :-1] + widths * np.linspace(1e-9, 1, 17)
    ratios = compute_unit_density(x, z) * widths / (envelope_table.build_areas()[:, None, None] * np.cosh(z / 2))
    assert ratios.max() <= 1
    assert np.all(ratios >= envelope_table.build_squeezes()[:, :-1, None] / envelope_table.SQUEEZE_LEVELS)
    assert np.all(edges[:, 0] == 0)


def test_exponential_hat_covers_the_tail():
    start, z = envelope_table.build_edges()[:, -1:], envelope_table.TILTS[:, None]
    rate = (np.pi**2 + z**2) / 2
    excess = np.linspace(0, 40, 200)
    assert np.all(compute_unit_density(start + excess / rate, z) <= envelope_table.STRIP_AREA * rate * np.exp(-excess))
    assert not envelope_table.build_squeezes()[:, -1].any()


def test_density_of_the_acceptance_test():
    x = np.geomspace(0.002, 10, 300)
    computed = [unit_shape.compute_unscaled_density.py_func(point, 3.0) for point in x]
    np.testing.assert_allclose(np.cosh(1.5) * np.array(computed), compute_unit_density(x, 3.0), rtol=1e-13)


def test_jump_weight_and_its_bounds():
    x = np.append(np.geomspace(1e-4, 100, 2000), fraction.SQUEEZE_END)
    k = np.arange(1, 300)[:, None]
    series = np.exp(-2 * np.pi**2 * k * (k - 1) * x).sum(0) / np.sqrt(x) - 1 / (np.sqrt(8 * np.pi) * x)
    np.testing.assert_allclose([fraction.compute_jump_weight.py_func(point) for point in x], series, rtol=1e-11)
    assert 0 < series.min() < series.max() < fraction.MAX_WEIGHT
    assert series[x <= fraction.SQUEEZE_END].min() > fraction.SQUEEZE_WEIGHT
    assert fraction.compute_jump_weight.py_func(1e-300) > fraction.SQUEEZE_WEIGHT


def bound_distance(b, z, mean, gamma_mean, gamma_shape, rest_mean, rest_shape):
    """Bound the Kolmogorov distance from PG(b, z) to a fit by ∫ |φ(t) − ψ(t)| / πt dt over t > 0."""
    log_t, step = np.linspace(-10, 7, 500, retstep=True)
    t = -1j * np.exp(log_t) / np.sqrt(compute_exact_cumulant(2, b, z))
    fitted = -b * (
        t * (mean - gamma_mean - rest_mean)
        + gamma_shape * special.log1p(t * gamma_mean / gamma_shape)
        + 2 * t * rest_mean / (1 + np.sqrt(1 + 2 * t * rest_mean / rest_shape))
    )
    return np.abs(np.exp(fitted) - np.exp(log_laplace(t, b, z))).sum() * step / np.pi


def test_fit_is_within_a_millionth():
    polynomials = cumulants.build_polynomials()
    for z in np.linspace(0, cumulants.MAX_FITTED_TILT - 1e-9, 601):
        piece, position = divmod(z / cumulants.PIECE_WIDTH, 1)
        fit = np.polyval(polynomials[int(piece)].T, position - 0.5)
        least = next(b for b in np.arange(1, 100, 1 / 16) if large.is_large.py_func(b, z))
        for b in [least, 1.1 * least, 2 * least, 100, 1e4, 1e6, 1e9, 1e12]:
            assert bound_distance(b, z, *fit) < 1e-6, (b, z)
        assert fit[cumulants.MEAN] > fit[cumulants.GAMMA_MEAN] + fit[cumulants.REST_MEAN]
        assert least * fit[cumulants.GAMMA_SHAPE] >= 1


def test_inverse_gaussian_limit_is_within_a_millionth():
    def limit_bound(b, z):
        return bound_distance(b, z, 0.5 / z, 0.0, 1.0, 0.5 / z, z / 2)

    assert large.is_large.py_func(16, envelope_table.MAX_TILT)
    assert 16 * np.exp(-envelope_table.MAX_TILT) < 1e-6  # the distance in total variation
    assert limit_bound(16, envelope_table.MAX_TILT) < 1e-6
    for b in [16, 1e3, 1e6, 1e9, 1e12]:
        assert limit_bound(b, cumulants.MAX_FITTED_TILT) < 1e-6


# The generator


@numba.njit
def draw_raw_bits(seed, count):
    state = random.reserve_rng()
    random.seed_rng(state, seed)
    return [random.draw_bits(state) for _ in range(count)]


def draw_normals(count):
    out = np.empty(count)
    random.fill_normal(random.create_rng(np.random.default_rng(5)), out)
    return out


@pytest.mark.parametrize("seed", [0, 2**63 - 1])
def test_bits_are_those_of_numpys_sfc64(seed):
    reference = np.random.SFC64()
    reference.state |= {"state": {"state": np.array([seed, seed, seed, 1], dtype=np.uint64)}}
    expected = reference.random_raw(random.WARM_UP + 100)[random.WARM_UP :]
    np.testing.assert_array_equal(draw_raw_bits(seed, 100), expected.view(np.int64))


def test_ziggurat_gives_normals():
    layers = random.build_ziggurat()
    areas = layers[:-1, 0] * np.diff(layers[:, 1])
    np.testing.assert_allclose(areas, areas[0], rtol=1e-9)
    cdf = choose_levels(10_000_000)
    assert compute_binned_p_value(draw_normals(10_000_000), special.ndtri(cdf), cdf) > MIN_P_VALUE


def test_neighboring_seeds_give_independent_streams():
    out, ones = np.empty((50_000, 3)), np.ones(3)
    for seed, row in enumerate(out):
        fill_polya_gamma(row, ones, ones, seed)
    correlations = np.corrcoef(np.hstack([out[1:], out[:-1]]).T) - np.eye(6)
    assert np.abs(correlations).max() * np.sqrt(len(out)) < MAX_ERRORS
    assert stats.kstest(out[:, 0], lambda x: compute_exact_cdf(x, 1, 1)).pvalue > MIN_P_VALUE


# Edges and the interface


@pytest.mark.parametrize("b", [1e-6, 0.5, 1, 7, 16, 1e9])
@pytest.mark.parametrize("z", [1e100, -1e300])
def test_huge_tilts_give_the_mean(b, z):
    np.testing.assert_allclose(draw_polya_gamma(b, z, 100, 0), compute_exact_mean(b, z), rtol=1e-12)


@pytest.mark.parametrize("z", [0, 5, 30, 50])
def test_huge_shapes_give_the_mean(z):
    for b in [1e40, np.finfo(float).max]:
        np.testing.assert_allclose(draw_polya_gamma(b, z, 100, 0), compute_exact_mean(b, z), rtol=1e-12)


@pytest.mark.parametrize(("b", "end"), [(1, envelope_table.MAX_TILT), (20, cumulants.MAX_FITTED_TILT)])
def test_last_tilt_in_each_table(b, end):
    z = np.nextafter(end, 0)
    error = draw_polya_gamma(b, z, 100_000, 6).mean() - compute_exact_mean(b, z)
    assert abs(error) < MAX_ERRORS * np.sqrt(compute_exact_cumulant(2, b, z) / 100_000)


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.floats() | st.floats(0, 20), st.floats() | st.floats(-50, 50), st.integers(0, 2**63 - 1))
def test_any_floats_give_a_draw_or_nan(b, z, seed):
    draws = fill_draws([b] * 20, [z] * 20, seed)
    np.testing.assert_array_equal(draws, fill_draws([b], [-z] * 20, seed))
    if not (np.isfinite(b) and np.isfinite(z) and b >= 0):
        assert np.isnan(draws).all()
    elif b == 0:
        assert np.all(draws == 0)
    else:
        assert np.all(np.isfinite(draws) & (draws >= 0))
        assert np.all(draws > 0) or b < 1e-6


def test_bad_rows_give_nan_and_leave_the_others():
    bad = [(b, z) for b in (0, 0.5, 1, 100) for z in (np.nan, np.inf, -np.inf)]
    bad += [(b, z) for b in (-0.5, -1, np.nan, np.inf, -np.inf) for z in (0, 20, 100)]
    draws = fill_draws(*zip(*bad, (0, 1), (0, 100), (1, 1), strict=True))
    assert np.isnan(draws[:-3]).all()
    assert draws[-3] == draws[-2] == 0 < draws[-1]


@pytest.mark.parametrize(
    ("b", "z", "size", "shape"),
    [
        (1, 0, 4, (4,)),
        (1, 0, (), ()),
        ([1], 0, None, (1,)),
        ([[1], [2]], [0, 1, 2], None, (2, 3)),
        ([1, 2], 0, [3, 2], (3, 2)),
        (1, [], None, (0,)),
        ([1, 2], 0, (0, 2), (0, 2)),
    ],
)
def test_result_shape(b, z, size, shape):
    assert draw_polya_gamma(b, z, size).shape == shape


def test_scalars_give_a_float():
    assert type(draw_polya_gamma(np.float32(1), np.array(2))) is float


def test_broadcasting_pairs_each_shape_with_its_tilt():
    b, z = np.array([[1e10], [3e10]]), np.asfortranarray([[0.0, 2, 50], [9, 1, 4]])
    np.testing.assert_allclose(draw_polya_gamma(b, z, (4, 2, 3), 0) / compute_exact_mean(b, z), 1, rtol=1e-4)


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 1],
        np.array([True, False, True]),
        np.array([1, 0, 1], dtype=np.float32),
        np.array([1, 0, 1], dtype=">f8"),
        np.array([1.0, 5, 0, 5, 1])[::2],
        np.frombuffer(np.array([1.0, 0, 1]).tobytes()),
        pd.Series([1.0, 0, 1], index=[7, 3, 5]),
        pd.Series([1, 0, 1], dtype="Int64"),
    ],
)
def test_array_likes_give_the_same_draws(values):
    plain = np.array([1.0, 0, 1])
    expected = draw_polya_gamma(plain, plain, rng=1)
    np.testing.assert_array_equal(draw_polya_gamma(values, values, rng=1), expected)


def test_seeds_repeat_and_generators_advance():
    rng = np.random.default_rng(1)
    assert draw_polya_gamma(1, 0, rng=1) == draw_polya_gamma(1, 0, rng=rng) != draw_polya_gamma(1, 0, rng=rng)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, -2], 0), "b must not be negative"),
        ((np.inf, 0), "b must be finite"),
        ((1, [0, np.nan]), "z must be finite"),
        ((None, 0), "b must be"),
        ((1, pd.Series([1, None], dtype="Int64")), "z must be"),
        ((1, np.ma.array([1, 2], mask=[0, 1])), "z must have no masked"),
        (("1", 0), "b must be a real number"),
        ((1, 1j), "z must be a real number"),
        ((10**400, 0), "b must be a real number"),
        (([1, 2], [0, 1, 2]), "do not broadcast together"),
        (([1, 2], 0, 3), "size=3"),
        (([[1], [2]], 0, 2), "size=2"),
        ((1, 0, -1), "size=-1"),
        ((1, 0, 2.5), "size=2.5"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        draw_polya_gamma(*arguments)
