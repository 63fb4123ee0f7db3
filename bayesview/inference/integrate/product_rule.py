"""The general quadrature rule for the integral of `sphere`, whose cost does not grow as the noise falls.

    E[f(n)] = sum over peaks p of E[share_p(n) f(n)],   sum over p of share_p(n) = 1

Over viewing directions n the integrand f has one or two peaks, or rings around the shape's longest axis. So
the coordinates (azimuth, slant) have their pole on that axis, and each peak gets a stretched product rule.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesview.backend.batching import map_batches
from bayesview.backend.trees import put_rows, take_rows
from bayesview.backend.types import FloatArray, Tensor
from bayesview.geometry.algebra import materialize, rsqrt, sincos, sum_terms, wrap_angle
from bayesview.geometry.rotations import MAX_SLANT, slant_to_sincos
from bayesview.inference import tuning
from bayesview.inference.estimate import LogIntegral
from bayesview.inference.integrate.sphere_rules import compute_scaled_bessel
from bayesview.inference.modes.newton import Mode, maximize_newton, select_best

# Fixed starts (azimuth, slant) that cover one quarter of the sphere.
_STARTS = np.stack(np.meshgrid([0.4, 1.2, 1.95, 2.75], [0.35, 1.3])).reshape(2, -1)


class PairStatistics(NamedTuple):
    """The sufficient statistics of a view V and a shape M in its principal frame."""

    cross: Tensor  # (3, 2): M'V
    spread: Tensor  # (3,): the diagonal of M'M


def integrate_pairs(statistics: PairStatistics, tolerances: FloatArray) -> LogIntegral:
    """Return the log integrals, refining each pair's rule until its error meets `tolerances`."""
    peaks, result = find_peaks(statistics), LogIntegral.create_empty(len(tolerances))
    for node_count, batch_size in tuning.PRODUCT_RULES:
        if len(rows := np.flatnonzero(~(result.error <= tolerances))):
            batch = take_rows((statistics, peaks), rows)
            put_rows(result, rows, map_batches(_apply_rule, batch_size, *batch, static=(node_count,)))
    return result


def find_peaks(statistics: PairStatistics) -> Mode:
    """Return the two highest peaks (pairs, 2, ...) of each pair of `statistics`, in (azimuth, slant)."""
    return map_batches(_maximize_integrand, tuning.PRODUCT_SEARCH_BATCH_SIZE, statistics)


def _evaluate_terms(
    statistics: PairStatistics, sa: Tensor, ca: Tensor, sb: Tensor, cb: Tensor
) -> tuple[Tensor, Tensor]:
    """Return kappa^2 and n'Dn / 2, from the sines and cosines of the azimuth a and the polar angle b."""
    ((x0, x1), (y0, y1), (z0, z1)), spread = statistics
    along = cb * (ca * x0 + sa * y0) - sb * z0 + ca * y1 - sa * x1
    across = cb * (ca * x1 + sa * y1) - sb * z1 - ca * y0 + sa * x0
    return along**2 + across**2, (sb**2 * (ca**2 * spread[0] + sa**2 * spread[1]) + cb**2 * spread[2]) / 2


def _estimate_planar_direction(statistics: PairStatistics) -> Tensor:
    """Return the direction (azimuth, slant) that explains the foreshortening of the two longer axes."""
    (a, b), (c, d) = statistics.cross[1:] / (statistics.spread[1:, None] + 1e-3)
    difference, mixed = (a * a + b * b - c * c - d * d) / 2, a * c + b * d
    gap = jnp.sqrt(difference**2 + mixed**2) + 1e-30
    largest = (a * a + b * b + c * c + d * d) / 2 + gap
    y = jnp.sqrt(jnp.maximum(gap - difference, 0) / largest)
    z = jnp.sqrt(jnp.maximum(gap + difference, 0) / largest) * jnp.where(mixed > 0, -1, 1)
    return jnp.stack([jnp.arctan2(y, (a * d - b * c) / largest), -jnp.arctanh(0.999999 * z)])


def _maximize_integrand(statistics: PairStatistics) -> Mode:
    """Return the two highest distinct peaks (2, ..., batch), or the only one twice."""
    pair_count, planar = statistics.cross.shape[-1], _estimate_planar_direction(statistics)
    statistics = jax.tree.map(lambda leaf: jnp.concatenate([leaf] * 4, -1), statistics)

    def evaluate_log_density(points: Tensor) -> Tensor:
        kappa_squared, quadratic = _evaluate_terms(
            statistics, *sincos(points[0]), *slant_to_sincos(points[1])
        )
        # Square roots approximate log I0 and the log prior, well enough to position the nodes.
        return jnp.sqrt(kappa_squared + 4) + quadratic - 2 * jnp.sqrt(points[1] ** 2 + 2)

    # One search starts in each quarter of the sphere. Opposite quarters hold a flat shape's mirror poses.
    signs = np.repeat([[1, -1, 1, -1], [1, -1, -1, 1]], pair_count, -1)
    planar = jnp.clip(jnp.abs(jnp.concatenate([planar] * 4, -1)), 0.05, 3.09)  # Off the saddles.
    starts = jnp.concatenate([planar[:, None], _STARTS[..., None] + 0 * planar[:, None]], 1) * signs[:, None]
    start, _ = select_best(starts.swapaxes(0, 1), evaluate_log_density(starts))
    width = rsqrt(statistics.spread[1:] + jnp.abs(statistics.cross[1:]).sum(1) + 10)
    modes = maximize_newton(evaluate_log_density, start, width, tuning.PRODUCT_NEWTON_STEPS)
    modes = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-1], 4, pair_count), modes)

    def select_mode(scores: Tensor) -> Mode:
        return jax.tree.map(lambda leaf: select_best(jnp.moveaxis(leaf, -2, 0), scores)[0], modes)

    first = select_mode(modes.log_density)
    across = wrap_angle(modes.position[0] - first.position[0]) / first.scale_tril[0, 0]
    along = (modes.position[1] - first.position[1] - first.scale_tril[1, 0] * across) / first.scale_tril[1, 1]
    penalty = tuning.PRODUCT_DUPLICATE_PENALTY * jnp.maximum(1 - (across**2 + along**2) / 9, 0)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), first, select_mode(modes.log_density - penalty))


def _apply_rule(node_count: int, statistics: PairStatistics, peaks: Mode) -> LogIntegral:
    """Return the log integral by a trapezoid rule of `node_count` squared nodes on each of the `peaks`.

    Arrays are (slant, azimuth, peak, pairs). The tangent of an even grid covers a whole line, or
    circle, and keeps the rule's exponential convergence.
    """
    azimuth, slant = peaks.position.swapaxes(0, 1)
    (width, _), (shear, slant_width) = jnp.moveaxis(peaks.scale_tril, 0, 2)
    shear, index = shear / width / (1 + width**2), np.arange(node_count)
    grid = np.tan((index - node_count // 2 + 0.25) * np.pi / node_count)[:, None, None]

    stretch = tuning.PRODUCT_STRETCH * np.sqrt(node_count)
    azimuth_scale = jnp.minimum(stretch / 2 * width, 1)
    half_tangent = azimuth_scale * grid
    sine, cosine = 2 * half_tangent / (1 + half_tangent**2), (1 - half_tangent**2) / (1 + half_tangent**2)
    s0, c0 = materialize(sincos(azimuth))
    sa, ca = materialize((s0 * cosine + c0 * sine, c0 * cosine - s0 * sine))
    center, offset = materialize((slant + shear * sine, stretch * slant_width * grid[:, None]))
    tangent = jnp.exp(jnp.clip(center, -MAX_SLANT, MAX_SLANT)) * jnp.exp(jnp.clip(offset, -60, 60))
    inverse = 1 / (1 + tangent**2)
    kappa_squared, quadratic = _evaluate_terms(statistics, sa, ca, 2 * tangent * inverse, 2 * inverse - 1)
    peak_terms = _evaluate_terms(statistics, s0, c0, *slant_to_sincos(slant))
    kappa, log_scale = jnp.sqrt(kappa_squared), (jnp.sqrt(peak_terms[0]) + peak_terms[1]).max(0)

    # The remaining terms do not cancel, so float32 suffices. Shares follow the distances to both peaks.
    exponent, prior = (
        (kappa + quadratic - log_scale).astype("f4"),
        ((2 * tangent * inverse) ** 2).astype("f4"),
    )
    s1, c1 = s0[::-1], c0[::-1]
    separation = (center - slant[::-1] - shear[::-1] * (sa * c1 - ca * s1)) / slant_width[::-1]
    distance = materialize((6 + 2 * (1 - cosine) / width**2).astype("f4"))
    distance += ((stretch * grid[:, None]) ** 2).astype("f4")
    other_distance = materialize((6 + 2 * (1 - ca * c1 - sa * s1) / width[::-1] ** 2).astype("f4"))
    other_distance += (separation.astype("f4") + (offset / slant_width[::-1]).astype("f4")) ** 2
    odds = jnp.exp(jnp.clip(peaks.log_density[::-1] - peaks.log_density, -7, 7)).astype("f4")
    terms = jnp.exp(jnp.clip(exponent, -60, 40)) * compute_scaled_bessel(kappa.astype("f4"), 16) * prior
    terms /= 1 + odds * (distance / other_distance) ** 4

    # Along each axis: the plain sum, the alternating sum, and the sum of the outer nodes.
    weights = np.stack([np.ones(node_count), (-1.0) ** index, (index < 2) | (index >= node_count - 2)])
    slant_weights = (weights * (1 + grid.ravel() ** 2)).astype("f4")
    # As its only consumer, the product would fuse a reshape into the loop of the terms, and make it scalar.
    outer_sum = sum_terms(slant_weights[2, i] * terms[i] for i in np.flatnonzero(weights[2]))
    sums = *jnp.tensordot(slant_weights[:2], terms, 1, precision="highest"), outer_sum
    area = azimuth_scale * (1 + grid**2) / (1 + half_tangent**2) * stretch * slant_width
    (masses, across, outer_azimuth), (along, both, _), (outer_slant, _, _) = (
        jnp.tensordot(weights, slant_sum * area, 1) for slant_sum in sums
    )
    mass = sum_terms(masses)
    # Alternating sums are the errors of rules with half the nodes. Doubling the nodes squares an error.
    aliasing = sum_terms(sum_terms(jnp.abs(alias)) ** 2 for alias in (across, along, both)) / mass**2
    # The outer nodes are widely spaced, so the mass there is not resolved.
    unresolved = sum_terms(outer_slant + outer_azimuth * (1 - azimuth_scale)) / mass * (16 / node_count) ** 2
    value = log_scale + jnp.log(mass * np.pi / (2 * node_count**2))
    return LogIntegral(value, 3 * (aliasing + unresolved) + 1e-5 + jnp.maximum(value - log_scale - 10, 0))
