"""The moments of each row's tilted distribution, by one quadrature for all likelihoods.

A row's site is the Gaussian function t(η) that replaces its likelihood exp f(η) in an approximation q. The tilted
distribution is q(η) exp f(η) / t(η), with t scaled to 1 at the mean of q. Integrals are over z, with η = mean + C z and
C Cᵀ the covariance of η. A row gets a coarse Gauss–Hermite rule, and a finer one if f − log t varies too much.

Most rows of a large model need only the coarse rule. With one predictor and a smooth f, it is applied to a tile of rows
at a time. A tile returns only the sum of f, so each row's values come from Hermite interpolation of its derivatives.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyder, polyint, polyval
from scipy.special import ndtri, roots_hermitenorm

from pymc_pg.linalg.dense import add_combination, copy_vector, fill_zeros
from pymc_pg.numerics.special import exp_negative, log_positive
from pymc_pg.rows.likelihood import Likelihood
from pymc_pg.rows.tile import TILE_SIZE, RowDensity, RowTile, WeightKind, load_parameters
from pymc_pg.runtime.abi import Floats, Struct, reserve_floats
from pymc_pg.runtime.jit import compile_cached, compile_inline

# Of the Gauss–Hermite rules, by predictor count. With under 5 nodes, a parabola can pass through a symmetric f.
ORDERS = {1: (5, 12), 2: (5, 8, 12), 3: (5, 6, 8)}
RANDOM_NODE_COUNTS = (128, 256, TILE_SIZE)  # for more predictors
COARSE, MEDIUM, FINE = range(3)
TILED_ORDER = ORDERS[1][COARSE]
TILE_RESULT_COUNT = 4 * TILE_SIZE
GRID_STEP = 0.1  # of t, for the fine rule of one predictor, whose nodes are sinh t
SHORT_GRID_LENGTH, LONG_GRID_LENGTH = 32, 100  # on each side. They reach z = 12 and z = 11,000
MAX_COARSE_RANGE, MAX_MEDIUM_RANGE = 0.2, 1.5  # of f − log t over the coarse nodes
MAX_TILED_DERIVATIVES = 1.0  # the sum of the magnitudes of its first two in z, for it to be interpolated
MAX_PEAK_DISTANCE = 6.0  # in z, within which the grid is centered on the peak of a scale mixture
TAPER_START, TAPER_END = 7.0, 11.0  # in z, of the weights for the moments, which a Cauchy tail would make infinite
MAX_LEVERAGE = 1.001  # a site's precision times its variance. Beyond rounding error, only negative sites allow more
MIN_RELATIVE_VARIANCE = 1e-7  # added to that of each predictor, which may be constant
VARIANCE_SHRINKAGE = 1e-4  # toward the identity, in case one node has all the mass


class Rule(Struct):
    nodes: Floats  # predictors by nodes
    log_widths: Floats  # log weights, for an integrand that includes exp(−z²/2)


class TiltedRows(Struct):
    """The inputs, the buffers and the results for one chunk. Arrays over rows have the layout of scores or weights."""

    density: RowDensity
    tile: RowTile
    writes_row_values: bool
    is_peaked: bool  # at η = 0, on a scale of 1
    is_tiled: bool  # whether the coarse rule is applied to whole tiles
    is_local: bool  # whether to stop at the nearest local minima of the tilted density
    node_values: Floats
    rules: Sequence[Rule]
    means: Floats
    covariances: Floats
    scores: Floats  # of the sites, at `means`
    weights: Floats
    nodes: Floats  # of the current row, in the layout of a tile
    steps: Floats  # C times `nodes`
    terms: Floats
    matrices: Floats  # five, of predictors by predictors
    antiderivatives: Floats  # from `build_antiderivatives`
    tile_work: Floats  # four quantities for each coarse node, in the layout of a tile
    score_changes: Floats  # of each site, for q to have the moments of its tilted distribution
    weight_changes: Floats
    higher_derivatives: Floats  # the third and the fourth of f that the tilted cumulants of the first predictor imply
    log_normalizer: float = 0.0  # this and the next two are summed over rows
    squared_shift: float = 0.0  # of the mean of z
    mismatch: float = 0.0  # twice the Kullback–Leibler divergence of the moments from those of q, to second order


class SiteChanges(NamedTuple):
    """The results in `TiltedRows`."""

    scores: Floats
    weights: Floats
    higher_derivatives: Floats
    variances: Floats  # of the first predictor under q
    log_normalizer: float
    squared_shift: float
    mismatch: float


def match_moments(
    likelihood: Likelihood,
    node_values: Floats,
    means: Floats,
    covariances: Floats,
    scores: Floats,
    weights: Floats,
    is_local: bool,
) -> SiteChanges:
    """Integrate the tilted distribution of each row, given the moments of q and the sites."""
    count = len(means)
    rows = TiltedRows(
        density=likelihood.density,
        tile=likelihood.allocate_tile(count),
        writes_row_values=likelihood.writes_row_values,
        is_peaked=likelihood.is_scale_mixture,
        is_tiled=is_smooth_scalar(likelihood, count),
        is_local=is_local,
        node_values=node_values,
        rules=build_rules(count, likelihood.is_scale_mixture or not likelihood.is_log_concave),
        means=means,
        covariances=covariances,
        scores=scores,
        weights=weights,
        nodes=np.empty((count, TILE_SIZE)),
        steps=np.empty((count, TILE_SIZE)),
        terms=np.empty(TILE_SIZE),
        matrices=np.zeros((5, count, count)),
        antiderivatives=build_antiderivatives(),
        tile_work=np.empty((4 * TILED_ORDER, TILE_SIZE)),
        score_changes=np.empty(scores.shape),
        weight_changes=np.empty(weights.shape),
        higher_derivatives=np.empty((2, means.shape[1])),
    )
    integrate_rows(rows)
    changes = rows.score_changes, rows.weight_changes, rows.higher_derivatives, covariances[0]
    return SiteChanges(*changes, rows.log_normalizer, rows.squared_shift, rows.mismatch)


def estimate_quadrature_ns(likelihood: Likelihood, predictor_count: int) -> float:
    """Return the cost of one row under the coarse rule."""
    node_count = len(build_rules(predictor_count, False)[COARSE].log_widths)
    overhead_ns = 8 if is_smooth_scalar(likelihood, predictor_count) else 25
    return node_count * predictor_count * (overhead_ns + likelihood.row_cost_ns)


def is_smooth_scalar(likelihood: Likelihood, predictor_count: int) -> bool:
    """Whether f is a concave function of one predictor, with the derivatives that a series needs."""
    return predictor_count == 1 and likelihood.is_log_concave and not likelihood.is_scale_mixture


@cache
def build_antiderivatives() -> Floats:
    """Return the map from a function's first and then second derivatives at the coarse nodes to its values there.

    The function is zero at z = 0.
    """
    nodes, monomials = build_rules(1, False)[COARSE].nodes[0], np.eye(2 * TILED_ORDER)
    derivatives = np.hstack([polyval(nodes, monomials), polyval(nodes, polyder(monomials))])
    return np.ascontiguousarray(np.linalg.solve(derivatives, polyval(nodes, polyint(monomials))).T)


@cache
def build_rules(predictor_count: int, has_long_tails: bool) -> list[Rule]:
    """Return the coarse, the medium and the fine rule."""
    if predictor_count not in ORDERS:
        node_counts = np.clip(RANDOM_NODE_COUNTS, min(4 * predictor_count, TILE_SIZE), None)
        return [_build_random_rule(predictor_count, node_count) for node_count in node_counts]
    rules = [_build_product_rule(predictor_count, order) for order in ORDERS[predictor_count]]
    if predictor_count == 1:
        length = LONG_GRID_LENGTH if has_long_tails else SHORT_GRID_LENGTH
        grid = GRID_STEP * np.arange(-length, length + 1)
        rules.append(Rule(nodes=np.sinh(grid), log_widths=np.log(GRID_STEP * np.cosh(grid) / math.sqrt(2 * math.pi))))
    return rules


def _build_rule(nodes: Floats, weights: Floats) -> Rule:
    log_widths = np.log(weights / weights.sum()) + np.square(nodes).sum(axis=0) / 2
    return Rule(nodes=np.ascontiguousarray(nodes), log_widths=log_widths)


def _build_product_rule(dimension: int, order: int) -> Rule:
    nodes, weights = (np.array(list(product(values, repeat=dimension))).T for values in roots_hermitenorm(order))
    return _build_rule(nodes, weights.prod(axis=0))


def _build_random_rule(dimension: int, node_count: int) -> Rule:
    """Return antithetic, stratified nodes whose first three moments are exact."""
    quantiles = np.tile(ndtri(np.arange(0.5, node_count // 2) / (node_count // 2)), (dimension, 1))
    left, _, right = np.linalg.svd(np.random.default_rng(0).permuted(quantiles, axis=1), full_matrices=False)
    half = math.sqrt(node_count / 2) * left @ right
    return _build_rule(np.hstack([half, -half]), np.ones(node_count))


@compile_inline
def _factorize_and_invert(matrix: Floats, size: int, inverse: Floats) -> None:
    """Replace the lower triangle of `matrix` by its Cholesky factor, and write the inverse of that."""
    for i in range(size):
        for j in range(i + 1):
            value = matrix[i * size + j]
            for k in range(j):
                value -= matrix[i * size + k] * matrix[j * size + k]
            if j < i:
                matrix[i * size + j] = value * inverse[j * size + j]
            else:
                matrix[i * size + i] = math.sqrt(max(value, 1e-12 * matrix[i * size + i]))
        inverse[i * size + i] = 1 / matrix[i * size + i]
        for j in range(i):
            value = 0.0
            for k in range(j, i):
                value -= matrix[i * size + k] * inverse[k * size + j]
            inverse[i * size + j] = value * inverse[i * size + i]


@compile_inline
def _evaluate_nodes(rows: TiltedRows, row: int, row_count: int, node_count: int) -> None:
    """Write f at the row's mean plus each of `steps` to `terms`."""
    tile = rows.tile
    tile.row_count = 1
    load_parameters(rows.density, rows.node_values, row, tile)
    if not rows.writes_row_values:
        for node in range(node_count):
            for k in range(tile.predictor_count):
                tile.eta[k * TILE_SIZE] = rows.means[k * row_count + row] + rows.steps[k * TILE_SIZE + node]
            rows.terms[node] = rows.density.evaluate_rows(tile, WeightKind.NONE)
        return
    tile.row_count = node_count
    for node in range(node_count):
        for k in range(tile.predictor_count):
            tile.eta[k * TILE_SIZE + node] = rows.means[k * row_count + row] + rows.steps[k * TILE_SIZE + node]
        for k in range(len(rows.density.parameters)):
            tile.parameters[k * TILE_SIZE + node] = tile.parameters[k * TILE_SIZE]
    rows.density.evaluate_rows(tile, WeightKind.NONE)
    for node in range(node_count):
        rows.terms[node] = tile.parameters[0] * tile.weights[node]  # the value of one copy, times the multiplicity


@compile_cached
def evaluate_remainders(rows: TiltedRows, row: int, rule: Rule, center: float, unit: float) -> float:
    """Write z = `center` + `unit` × the rule's nodes to `nodes`, and f − log t there to `terms`. Return its range."""
    size, count, root = rows.tile.predictor_count, len(rule.log_widths), rows.matrices
    row_count = len(rows.means) // size
    for k in range(size):
        for node in range(count):
            rows.nodes[k * TILE_SIZE + node], step = center + unit * rule.nodes[k * count + node], 0.0
            for m in range(k + 1):
                step += root[k * size + m] * rows.nodes[m * TILE_SIZE + node]
            rows.steps[k * TILE_SIZE + node] = step
    _evaluate_nodes(rows, row, row_count, count)
    lowest, highest = math.inf, -math.inf
    for node in range(count):
        term = rows.terms[node]
        for k in range(size):
            step, weights = rows.steps[k * TILE_SIZE + node], rows.weights[k * (k + 1) // 2 * row_count + row :]
            score, weight = rows.scores[k * row_count + row], weights[k * row_count]
            if size == 1 and 1 < weight * root[0] ** 2 < MAX_LEVERAGE:
                weight = 1 / root[0] ** 2
            slope = score - 0.5 * weight * step
            for m in range(k):
                slope -= weights[m * row_count] * rows.steps[m * TILE_SIZE + node]
            term -= slope * step
        rows.terms[node] = term = term if term < math.inf else -math.inf
        lowest, highest = min(lowest, term), max(highest, term)
    return highest - lowest


@compile_inline
def _keep_nearest_peak(nodes: Floats, log_densities: Floats) -> None:
    """Set `log_densities` to −∞ beyond the local minima around the peak that an ascent from z = 0 reaches."""
    peak, last = 0, len(log_densities) - 1
    while peak < last and nodes[peak + 1] <= 0:
        peak += 1
    for side in (1, -1):
        while 0 < peak < last and log_densities[peak + side] > log_densities[peak]:
            peak += side
    for side in (1, -1):
        for node in range(peak + side, last + 1 if side > 0 else -1, side):
            if not log_densities[node] <= log_densities[node - side]:
                log_densities[node] = -math.inf


@compile_inline
def _normalize_terms(rows: TiltedRows, rule: Rule, is_local: bool) -> float:
    """Replace the remainders in `terms` by the weights for the moments. Return the log of the whole integral."""
    terms, size = rows.terms[: len(rule.log_widths)], rows.tile.predictor_count
    for k in range(size):
        for node in range(len(terms)):
            terms[node] -= 0.5 * rows.nodes[k * TILE_SIZE + node] ** 2
    if is_local:
        _keep_nearest_peak(rows.nodes, terms)
    highest, total, window_total = -math.inf, 0.0, 0.0
    for node in range(len(terms)):
        terms[node] += rule.log_widths[node]
        highest = max(highest, terms[node])
    for node in range(len(terms)):
        weight = math.exp(terms[node] - highest)
        terms[node] = weight * min(1.0, max(0.0, (TAPER_END - abs(rows.nodes[node])) / (TAPER_END - TAPER_START)))
        total, window_total = total + weight, window_total + terms[node]
    for node in range(len(terms)):
        terms[node] /= window_total
    return highest + math.log(total)


@compile_inline
def _write_changes(rows: TiltedRows, row: int, row_count: int, weights: Floats) -> None:
    """Write the change of the row's site that gives q the mean and the covariance of `nodes` under `weights`."""
    size = rows.tile.predictor_count
    inverse_root, covariance = rows.matrices[size**2 :], rows.matrices[2 * size**2 :]
    inverse_tilted, whitening, mean = rows.matrices[3 * size**2 :], rows.matrices[4 * size**2 :], rows.steps
    for k in range(size):
        mean[k] = 0.0
        for node in range(len(weights)):
            mean[k] += weights[node] * rows.nodes[k * TILE_SIZE + node]
        rows.squared_shift += mean[k] ** 2
        rows.mismatch += mean[k] ** 2
        for m in range(k + 1):
            excess = -mean[k] * mean[m] - (k == m)
            for node in range(len(weights)):
                excess += weights[node] * rows.nodes[k * TILE_SIZE + node] * rows.nodes[m * TILE_SIZE + node]
            covariance[k * size + m] = (k == m) + (1 - VARIANCE_SHRINKAGE) * excess
            rows.mismatch += excess**2 / (1 + (k == m))
    variance = 1 + (covariance[0] - 1) / (1 - VARIANCE_SHRINKAGE)
    third_moment = fourth_moment = 0.0
    for node in range(len(weights)):
        third_moment += weights[node] * (rows.nodes[node] - mean[0]) ** 3
        fourth_moment += weights[node] * (rows.nodes[node] - mean[0]) ** 4
    rows.higher_derivatives[row] = third_moment * inverse_root[0] ** 3
    rows.higher_derivatives[row_count + row] = (fourth_moment - 3 * variance**2) * inverse_root[0] ** 4
    _factorize_and_invert(covariance, size, inverse_tilted)
    for k in range(size):
        rows.score_changes[k * row_count + row] = whitened_mean = 0.0
        fill_zeros(whitening[k * size :][: k + 1])
        for j in range(k + 1):
            whitened_mean += inverse_tilted[k * size + j] * mean[j]
            for m in range(j + 1):
                whitening[k * size + m] += inverse_tilted[k * size + j] * inverse_root[j * size + m]
        for m in range(k + 1):
            rows.score_changes[m * row_count + row] += whitening[k * size + m] * whitened_mean
    for k in range(size):
        for m in range(k + 1):
            change = 0.0
            for j in range(k * size, size**2, size):
                change += whitening[j + k] * whitening[j + m] - inverse_root[j + k] * inverse_root[j + m]
            rows.weight_changes[(k * (k + 1) // 2 + m) * row_count + row] = change


@compile_inline
def _regularize_variance(variance: float, weight: float) -> float:
    return max(variance, 0.0) + MIN_RELATIVE_VARIANCE / (1 + abs(weight))


@compile_cached
def integrate_row(rows: TiltedRows, row: int) -> float:
    """Write the results for one `row`, and add to the sums. Return f at the middle node of the coarse rule."""
    size, root = rows.tile.predictor_count, rows.matrices
    row_count = len(rows.means) // size
    for k in range(size):
        for m in range(k + 1):
            root[k * size + m] = rows.covariances[(k * (k + 1) // 2 + m) * row_count + row]
        root[k * size + k] = _regularize_variance(root[k * size + k], rows.weights[k * (k + 3) // 2 * row_count + row])
    _factorize_and_invert(root, size, rows.matrices[size**2 :])
    level, center, unit = COARSE, 0.0, 1.0
    remainder_range = evaluate_remainders(rows, row, rows.rules[COARSE], center, unit)
    central_value = rows.terms[len(rows.rules[COARSE].log_widths) // 2]
    if not remainder_range < MAX_COARSE_RANGE:
        level = MEDIUM if remainder_range < MAX_MEDIUM_RANGE and not rows.is_peaked else FINE
        if rows.is_peaked and abs(rows.means[row]) < MAX_PEAK_DISTANCE * root[0]:
            center, unit = -rows.means[row] / root[0], min(1.0, 1 / root[0])
        evaluate_remainders(rows, row, rows.rules[level], center, unit)
    rule = rows.rules[level]
    is_local = rows.is_local or rows.weights[row] * root[0] ** 2 >= MAX_LEVERAGE  # where q / t grows without limit
    rows.log_normalizer += _normalize_terms(rows, rule, is_local and level == FINE and size == 1)
    rows.log_normalizer += math.log(unit) if unit < 1 else 0.0
    _write_changes(rows, row, row_count, rows.terms[: len(rule.log_widths)])
    return central_value


@compile_cached
def interpolate_remainders(rows: TiltedRows, start: int, sds: Floats, remainders: Floats, ranges: Floats) -> float:
    """Return the sum of f at the means, for the tile of len(`sds`) rows from row `start`.

    Write f − log t at each coarse node, less its value at z = 0, to `remainders`. Write its range to `ranges`, or a
    value of at least `MAX_COARSE_RANGE` where the interpolation is unreliable.
    """
    tile, count, derivatives, total = rows.tile, len(sds), rows.tile_work, 0.0
    means, scores, weights = rows.means[start:], rows.scores[start:], rows.weights[start:]
    tile.row_count = count
    load_parameters(rows.density, rows.node_values, start, tile)
    fill_zeros(ranges)
    for node in range(TILED_ORDER):
        z = rows.rules[COARSE].nodes[node]
        for i in range(count):
            tile.eta[i] = means[i] + z * sds[i]
        value = rows.density.evaluate_rows(tile, WeightKind.EXACT)
        total = value if node == TILED_ORDER // 2 else total
        slopes, curvatures = derivatives[node * TILE_SIZE :], derivatives[(TILED_ORDER + node) * TILE_SIZE :]
        for i in range(count):
            slopes[i] = (tile.score[i] - scores[i] + weights[i] * z * sds[i]) * sds[i]
        for i in range(count):
            curvatures[i] = (weights[i] - tile.weights[i]) * sds[i] * sds[i]
        for i in range(count):
            is_smooth = abs(slopes[i]) + abs(curvatures[i]) < MAX_TILED_DERIVATIVES
            ranges[i] = ranges[i] if is_smooth else math.inf
    fill_zeros(remainders)
    for node in range(TILED_ORDER):
        coefficients = rows.antiderivatives[2 * TILED_ORDER * node :][: 2 * TILED_ORDER]
        add_combination(derivatives, TILE_SIZE, coefficients, remainders[node * TILE_SIZE :][:count])
    for i in range(count):
        lowest = highest = 0.0
        for node in range(TILED_ORDER):
            value = remainders[node * TILE_SIZE + i]
            lowest, highest = value if value < lowest else lowest, value if value > highest else highest
        ranges[i] += highest - lowest
    return total


@compile_cached
def integrate_tile(rows: TiltedRows, start: int, count: int) -> None:
    """Do the work of `integrate_row` for `count` rows of one predictor, from row `start`."""
    rule, row_count = rows.rules[COARSE], len(rows.means)
    masses = rows.tile_work[2 * TILED_ORDER * TILE_SIZE :][: TILED_ORDER * TILE_SIZE]
    sds = rows.tile_work[3 * TILED_ORDER * TILE_SIZE :][:count]
    ranges = rows.tile_work[(3 * TILED_ORDER + 1) * TILE_SIZE :][:count]
    for i in range(count):
        sds[i] = math.sqrt(_regularize_variance(rows.covariances[start + i], rows.weights[start + i]))
    log_normalizer = interpolate_remainders(rows, start, sds, masses, ranges)
    if not math.isfinite(log_normalizer):
        for row in range(start, start + count):
            integrate_row(rows, row)
        return
    for node in range(TILED_ORDER):
        log_weight, values = rule.log_widths[node] - rule.nodes[node] ** 2 / 2, masses[node * TILE_SIZE :]
        for i in range(count):
            values[i] = exp_negative(abs(log_weight + values[i]))  # negative, if the range is small
    # Results go to the stack first: outputs that might alias the inputs would stop the loop from vectorizing.
    results, squared_shift, mismatch = reserve_floats(TILE_RESULT_COUNT), 0.0, 0.0
    for i in range(count):
        total = mean = variance = third_moment = fourth_moment = 0.0
        for node in range(TILED_ORDER):
            total += masses[node * TILE_SIZE + i]
            mean += masses[node * TILE_SIZE + i] * rule.nodes[node]
        normalizer, inverse_sd = 1 / total, 1 / sds[i]
        mean *= normalizer
        for node in range(TILED_ORDER):
            deviation = rule.nodes[node] - mean
            term = normalizer * masses[node * TILE_SIZE + i] * deviation * deviation
            variance += term
            third_moment += term * deviation
            fourth_moment += term * deviation * deviation
        precision, is_accurate = 1 / (1 + (1 - VARIANCE_SHRINKAGE) * (variance - 1)), ranges[i] < MAX_COARSE_RANGE
        results[i], results[TILE_SIZE + i] = mean * precision * inverse_sd, (precision - 1) * inverse_sd * inverse_sd
        results[2 * TILE_SIZE + i] = third_moment * inverse_sd * inverse_sd * inverse_sd
        results[3 * TILE_SIZE + i] = (fourth_moment - 3 * variance * variance) * (inverse_sd * inverse_sd) ** 2
        log_total = log_positive(total)
        log_normalizer += log_total if is_accurate else 0.0
        squared_shift += mean * mean if is_accurate else 0.0
        mismatch += (variance - 1) * (variance - 1) / 2 if is_accurate else 0.0
    copy_vector(results[:count], rows.score_changes[start:])
    copy_vector(results[TILE_SIZE:][:count], rows.weight_changes[start:])
    copy_vector(results[2 * TILE_SIZE :][:count], rows.higher_derivatives[start:])
    copy_vector(results[3 * TILE_SIZE :][:count], rows.higher_derivatives[row_count + start :])
    for i in range(count):
        if not ranges[i] < MAX_COARSE_RANGE:
            log_normalizer -= integrate_row(rows, start + i)
    rows.log_normalizer += log_normalizer
    rows.squared_shift += squared_shift
    rows.mismatch += squared_shift + mismatch


@compile_cached
def integrate_rows(rows: TiltedRows) -> None:
    row_count = len(rows.means) // rows.tile.predictor_count
    if rows.is_tiled:
        for start in range(0, row_count, TILE_SIZE):
            integrate_tile(rows, start, min(TILE_SIZE, row_count - start))
    else:
        for row in range(row_count):
            integrate_row(rows, row)
