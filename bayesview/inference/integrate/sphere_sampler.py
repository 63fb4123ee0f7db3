"""An unbiased estimate of the integral of `sphere`, with one draw of the pose, at a small fixed cost.

A viewing direction is (cos a, sin a, h) / sqrt(1 + h^2), with the shape's longest axis last, so that the
peaks of a flat shape and the rings of a rod are both aligned with the coordinates. The estimate is

    mean_j f(a_j, h_j) / q(a_j, h_j),

where q is an equal mixture of two heavy-tailed densities, one on the peak of each hemisphere, and the nodes
are a randomly shifted lattice mapped through q. A node drawn in proportion to its term, with the estimate as
its weight, is a properly weighted draw of the direction. Arrays have the batch last.
"""

from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesview.backend.types import FloatArray, PyTree, Tensor
from bayesview.geometry.algebra import Vector, dot, materialize, rsqrt, sincos, sum_terms
from bayesview.geometry.algebra import cross as cross_product
from bayesview.inference import tuning
from bayesview.inference.integrate.sphere_rules import compute_scaled_bessel

UNIFORM_COUNT = 5
"""The uniform variates that `sample_pose` needs for each pair."""


class _Direction(NamedTuple):
    cosine: Tensor  # Of the azimuth a.
    sine: Tensor
    height: Tensor  # h: the cotangent of the polar angle.


class _Component(NamedTuple):
    """A wrapped Cauchy density of the azimuth, times a t density (2 degrees of freedom) of the height."""

    center: _Direction
    azimuth_scale: Tensor  # Of the tangent of half the offset in azimuth: 1 is uniform.
    height_scale: Tensor
    shear: Tensor  # The shift of the height, per unit sine of the offset in azimuth.
    area: Tensor  # Of the peak, up to a constant factor.


def sample_pose(
    node_count: int, step_count: int, cross: Tensor, spread: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log of an estimate of the integral, and a camera's entries in the principal frame.

    `cross` (3, 2, batch) is M'V, `spread` (3, batch) the diagonal of M'M in ascending order, and `uniforms`
    is (`UNIFORM_COUNT`, batch). `node_count` is a key of `tuning.SAMPLER_LATTICE_GENERATORS`, and
    `step_count` Newton steps locate the peaks.
    """
    spread = jnp.maximum(spread, 0)
    components = _fit_components(cross, spread, step_count)
    # Even nodes belong to the first component and odd nodes to the second. Each half is itself a lattice.
    steps = np.arange(node_count).reshape(-1, 2, 1) / node_count
    heights = (steps * tuning.SAMPLER_LATTICE_GENERATORS[node_count] % 1).astype("f4") + _to_float32(
        uniforms[1]
    )
    float32_components = _to_float32(components)
    offsets = _compute_offsets(
        float32_components, _shift_half_angles(steps, uniforms[0]), heights - jnp.floor(heights)
    )
    separation = _to_float32([leaf - leaf[::-1] for leaf in components.center])
    swapped = materialize(jax.tree.map(lambda leaf: leaf[::-1], float32_components))
    proposal = _evaluate_component(float32_components, offsets)
    proposal += _evaluate_component(swapped, [x + y for x, y in zip(offsets, separation, strict=True)])
    log_scale, terms = _evaluate_integrand(cross, spread, components.center, offsets)

    # The reversals stop XLA from writing the terms over an operand, which would make its loop scalar.
    index, total = _select_index(
        materialize((terms / proposal)[::-1])[::-1].reshape(node_count, -1), uniforms[2]
    )
    cosine, sine, height = (
        jnp.where(index % 2 == 0, *center) + _take_option(offset.reshape(node_count, -1), index)
        for center, offset in zip(components.center, offsets, strict=True)
    )
    norm = jnp.sqrt(cosine**2 + sine**2)
    camera = _sample_roll(cross, _Direction(cosine / norm, sine / norm, height), uniforms[3:])
    return log_scale + jnp.log(total * (2 / node_count)), camera


def _select_index(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return an index drawn in proportion to `weights` (options, batch) by `uniform`, and their sum."""
    *partial_sums, total = accumulate(weights)
    threshold = uniform.astype(weights.dtype) * total
    return sum_terms((partial_sum < threshold).astype("i4") for partial_sum in partial_sums), total


def _take_option(options: Tensor, index: Tensor) -> Tensor:
    return jnp.take_along_axis(options, index[None], 0, mode="promise_in_bounds")[0]


def _to_float32(tree: PyTree) -> PyTree:
    return materialize(jax.tree.map(lambda leaf: leaf.astype("f4"), tree))


def _shift_half_angles(steps: FloatArray, uniform: Tensor) -> Vector:
    """Return the float32 sine and cosine of pi * (`steps` + `uniform`)."""
    sine, cosine = materialize(sincos(np.pi * uniform.astype("f4")))
    step_sine, step_cosine = np.sin(np.pi * steps).astype("f4"), np.cos(np.pi * steps).astype("f4")
    return sine * step_cosine + cosine * step_sine, cosine * step_cosine - sine * step_sine


def _build_camera(direction: _Direction) -> tuple[Vector, Vector]:
    """Return the rows of the camera of zero roll that looks along `direction`."""
    cosine, sine, height = direction
    radius = rsqrt(1 + height**2)
    return [height * radius * cosine, height * radius * sine, -radius], [-sine, cosine, 0.0]


def _compute_resultant(cross: Tensor, first_row: Vector, second_row: Vector) -> Vector:
    """Return the coefficients of the cosine and sine of the roll in tr(camera @ `cross`)."""
    x, y = cross[:, 0], cross[:, 1]
    return [dot(first_row, x) + dot(second_row, y), dot(first_row, y) - dot(second_row, x)]


def _evaluate_exponent(cross: Tensor, spread: Tensor, direction: _Direction) -> tuple[Tensor, Tensor]:
    """Return kappa + n'Dn / 2, and kappa, at `direction`."""
    resultant = _compute_resultant(cross, *_build_camera(direction))
    concentration = jnp.sqrt(dot(resultant, resultant))
    hidden = dot(spread, [x**2 for x in direction]) / (1 + direction.height**2)
    return concentration + hidden / 2, concentration


def _compute_offsets(component: _Component, half_angle: Vector, uniform: Tensor) -> Vector:
    """Return a draw from `component` less its center, from `half_angle` (sine, cosine) and `uniform`."""
    sine, cosine, center = half_angle[0] * component.azimuth_scale, half_angle[1], component.center
    factor = 2 * sine / (cosine**2 + sine**2)
    sine, versine = factor * cosine, factor * sine
    quantile = (uniform - 0.5) / jnp.sqrt(uniform * (1 - uniform) + 1e-7)
    return [
        -center.cosine * versine - center.sine * sine,
        center.cosine * sine - center.sine * versine,
        component.shear * sine + component.height_scale * quantile,
    ]


def _evaluate_component(component: _Component, offsets: Vector) -> Tensor:
    """Return 4 pi times the density of `component` at `offsets` from its center."""
    center, scale, (dc, ds, dh) = component.center, component.azimuth_scale, offsets
    residual = dh - component.shear * (ds * center.cosine - dc * center.sine)
    root = jax.lax.rsqrt(component.height_scale**2 + residual**2)
    return (
        (component.height_scale * root) ** 2
        * root
        * scale
        / (scale**2 + (1 - scale**2) * (dc**2 + ds**2) / 4)
    )


def _evaluate_integrand(
    cross: Tensor, spread: Tensor, center: _Direction, offsets: Vector
) -> tuple[Tensor, Tensor]:
    """Return a log scale, and f times the area element at `offsets` from `center`, divided by that scale.

    The nodes are evaluated in float32, as changes from `center`, which have no large terms to cancel.
    """
    exponent, concentration = _evaluate_exponent(cross, spread, center)
    radius, x, y = rsqrt(1 + center.height**2), cross[:, 0], cross[:, 1]
    normal = [radius * entry for entry in center]
    slope = [
        2 * (c - a * dot(x, normal) - b * dot(y, normal))
        for a, b, c in zip(x, y, cross_product(x, y), strict=True)
    ]
    log_scale = exponent[0]
    x, y, spread, center, radius, normal, slope, concentration, exponent = _to_float32(
        (list(x), list(y), list(spread), center, radius, normal, slope, concentration, exponent - log_scale)
    )

    (dc, ds, dh), height = offsets, center.height + offsets[2]
    node_radius = jax.lax.rsqrt(1 + height**2)
    sine, cosine = -dh * node_radius * radius, (1 + height * center.height) * node_radius * radius
    versine = sine**2 / (1 + jnp.abs(cosine)) + (
        jnp.abs(cosine) - cosine
    )  # Of the change in the polar angle.
    growth = normal[2] * sine - radius * versine
    change = [
        growth * center.cosine + node_radius * dc,
        growth * center.sine + node_radius * ds,
        -normal[2] * versine - radius * sine,
    ]
    squared_change = dot(slope, change) - dot(x, change) ** 2 - dot(y, change) ** 2
    node_concentration = jnp.sqrt(jnp.maximum(concentration**2 + squared_change, 1e-20))
    exponent += squared_change / (concentration + node_concentration)
    exponent += dot(spread, [d * (n + d / 2) for d, n in zip(change, normal, strict=True)])
    bessel = compute_scaled_bessel(node_concentration, 9)
    return log_scale, jnp.exp(jnp.clip(exponent, -50, 40)) * bessel * node_radius**3


def _initialize_directions(cross: Tensor, spread: Tensor) -> _Direction:
    """Return a start (2, batch) in each hemisphere, from the least-squares affine camera."""
    x, y, z = cross
    length = jnp.sqrt(dot(z, z)) + 1e-30
    # The bounds keep the starts off the pole, and off the saddles between a flat shape's mirror poses.
    radius = jnp.minimum((length + 1) / (spread[2] + 1), jnp.sqrt(1 - 0.5 * rsqrt(spread[2] + 1)))
    axial = np.array([[1.0], [-1.0]]) * jnp.sqrt(1 - radius**2)
    (x_along, x_across), (y_along, y_across) = ((-dot(z, v), z[1] * v[0] - z[0] * v[1]) for v in (x, y))
    cosine = (axial * x_along + y_across) / (length * (axial**2 * spread[0] + spread[1] + 1e-30))
    limit = jnp.sqrt(1 - 0.5 * rsqrt(spread[1] + 1))
    cosine = jnp.clip(cosine, -limit, limit)
    sine = jnp.where(axial * y_along > x_across, 1, -1) * jnp.sqrt(1 - cosine**2)
    return _Direction(cosine, sine, axial / radius)


def _take_newton_step(cross: Tensor, spread: Tensor, direction: _Direction) -> _Component:
    """Return the component that fits the integrand at `direction`, centered one Newton step uphill.

    Derivatives are in the azimuth a and polar angle b. sqrt(kappa^2 + 4) approximates log I0(kappa).
    """
    ca, sa, height = direction
    sb = rsqrt(1 + height**2)
    cb, (x, y, z) = height * sb, cross
    e, f = [ca * x[i] + sa * y[i] for i in range(2)], [ca * y[i] - sa * x[i] for i in range(2)]
    p = [cb * e[0] - sb * z[0] + f[1], cb * e[1] - sb * z[1] - f[0]]
    p_a, p_b = [cb * f[0] - e[1], cb * f[1] + e[0]], [-sb * e[i] - cb * z[i] for i in range(2)]
    inverse = rsqrt(dot(p, p) + 4)
    k_a, k_b = dot(p, p_a) * inverse, dot(p, p_b) * inverse
    gap, excess = spread[1] - spread[0], ca**2 * spread[0] + sa**2 * spread[1] - spread[2]
    slope_a, slope_b = k_a + sb**2 * ca * sa * gap, k_b + sb * cb * excess + 3 * height
    aa = (dot(p, p) + sb * dot(p, z) - dot(p_a, p_a) + k_a**2) * inverse - sb**2 * (ca**2 - sa**2) * gap
    ab = (sb * dot(p, f) - dot(p_a, p_b) + k_a * k_b) * inverse - 2 * sb * cb * ca * sa * gap
    bb = (cb * dot(p, e) - sb * dot(p, z) - dot(p_b, p_b) + k_b**2) * inverse - (cb**2 - sb**2) * excess
    # Where mirror poses merge the peak is quartic, and the square root of the spread sets its width.
    floor = tuning.SAMPLER_CURVATURE_FLOOR * jnp.sqrt(spread[1:] + 1)
    variance_b = 1 / jnp.maximum(jnp.abs(bb + 3 + 3 * height**2), floor[1])
    shear = -ab * variance_b
    variance_a = 1 / jnp.maximum(jnp.abs(aa + ab * shear), floor[0] * sb**2)

    step_a = materialize(jnp.clip((slope_a + shear * slope_b) * variance_a, -0.7, 0.7))
    step_b = jnp.clip(slope_b * variance_b + shear * step_a, -0.4, 0.4)
    step_b = step_b / jnp.maximum(1, -2 * height * step_b)  # At most halfway to the pole.
    norm = rsqrt(1 + step_a**2)
    center = (ca - step_a * sa) * norm, (sa + step_a * ca) * norm, (height - step_b) / (1 + height * step_b)
    width_a, width_b = jnp.sqrt(variance_a), jnp.sqrt(variance_b)
    azimuth_scale = jnp.minimum(tuning.SAMPLER_AZIMUTH_STRETCH / 2 * width_a, 1)
    return _Component(
        _Direction(*center),
        azimuth_scale,
        tuning.SAMPLER_HEIGHT_STRETCH * width_b * (1 + height**2),
        -shear * (1 + height**2) / (1 + variance_a),
        azimuth_scale * width_b * sb,
    )


def _fit_components(cross: Tensor, spread: Tensor, step_count: int) -> _Component:
    """Return a component (2, batch) on each peak, the higher first, or twice if the swapped is negligible."""
    start = _initialize_directions(cross, spread)
    components = jax.lax.fori_loop(
        0,
        step_count,
        lambda _, component: _take_newton_step(cross, spread, component.center),
        _Component(start, *[start.height] * 4),
    )
    log_mass = _evaluate_exponent(cross, spread, components.center)[0] + jnp.log(components.area.astype("f4"))
    lead = materialize(log_mass[0] - log_mass[1])
    uses_north = (lead > 0) == (jnp.abs(lead) > np.array([[-1], [tuning.SAMPLER_NEGLIGIBLE_PEAK]]))
    return materialize(jax.tree.map(lambda leaf: jnp.where(uses_north, leaf[0], leaf[1]), components))


def _sample_roll(cross: Tensor, direction: _Direction, uniforms: Tensor) -> Tensor:
    """Return the camera along `direction` with a von Mises roll, drawn among shifted nodes by `uniforms`."""
    first_row, second_row = _build_camera(materialize(direction))
    along, across = _compute_resultant(cross, first_row, second_row)
    along += 1e-100  # A view that is all zero still gets a camera.
    concentration = jnp.sqrt(along**2 + across**2)
    scale, sharpness = _to_float32(
        (rsqrt(1 + 4 * concentration / tuning.SAMPLER_ROLL_STRETCH**2), concentration)
    )
    steps = np.arange(tuning.SAMPLER_ROLL_NODES)[:, None] / tuning.SAMPLER_ROLL_NODES
    sine, cosine = _shift_half_angles(steps, uniforms[0])
    sine *= scale
    inverse = 1 / (cosine**2 + sine**2)
    weights = jnp.exp(jnp.maximum(-2 * sharpness * sine**2 * inverse, -50)) * inverse
    index = _select_index(materialize(weights), uniforms[1])[0]
    sine, cosine = materialize([_take_option(x, index).astype(cross.dtype) for x in (sine, cosine)])
    squared_norm = cosine**2 + sine**2
    sine, cosine = 2 * sine * cosine, cosine**2 - sine**2
    divisor = concentration * squared_norm
    cosine, sine = (along * cosine - across * sine) / divisor, (across * cosine + along * sine) / divisor
    rows = list(zip(first_row, second_row, strict=True))
    return [[cosine * u - sine * v for u, v in rows], [sine * u + cosine * v for u, v in rows]]
