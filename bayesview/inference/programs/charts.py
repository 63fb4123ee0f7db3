"""Coordinates in which the posterior of a program's latents is near a mixture of Gaussians.

A point is (azimuth, slant, roll) of each camera, then the other latents, less their prior median and over
their prior spread. A quaternion is its camera and the logarithm of its length. Cameras are relative to a
frame that moves with the object, because rotating the shape and every camera together changes the density
little.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import i0e
from scipy.stats import iqr

from bayesview.backend.types import FloatArray, Tensor
from bayesview.backend.vectorization import map_last_axis
from bayesview.density.interface import Space
from bayesview.geometry.algebra import Vector, sincos
from bayesview.geometry.rotations import angles_to_quaternion, multiply_quaternions
from bayesview.inference import tuning
from bayesview.inference.programs import collapse
from bayesview.inference.programs.density import Program, derive_key
from bayesview.inference.programs.structure import RotationSite, Structure

_LOG_SPHERE_AREA = np.log(2 * np.pi**2)  # Of the unit quaternions.


class Standardization(NamedTuple):
    """The center and the spread of each unbounded coordinate."""

    center: Tensor
    spread: Tensor

    @classmethod
    def from_draws(cls, draws: FloatArray) -> "Standardization":
        """Return the median of `draws` (count, n), and the deviation of a normal with their quartiles."""
        return cls(np.median(draws, 0), iqr(draws, 0, scale="normal") if draws.size else np.zeros(0))


def extract_unbounded(
    view_latents: FloatArray, site: RotationSite | None, has_radius: bool = True
) -> FloatArray:
    """Return the coordinates of `view_latents` (..., view_size) but the camera's, the log radius last."""
    if not site:
        return view_latents
    log_radius = np.log(np.linalg.norm(site.decode(view_latents), axis=-1, keepdims=True))
    others = np.delete(view_latents, np.s_[site.start : site.start + 4], -1)
    return np.concatenate([others, log_radius][: 1 + has_radius], -1)


def assemble_latents(
    unbounded: Array, quaternion: Array, site: RotationSite, has_radius: bool = True
) -> tuple[Array, Array]:
    """Invert `extract_unbounded`, given the site's unit `quaternion` (4, ...), along the first axis.

    Also returns the log volume of the quaternions of one sign, per unit of log radius and of uniform
    rotation.
    """
    others, log_radius = (unbounded[:-1], unbounded[-1]) if has_radius else (unbounded, 0 * quaternion[0])
    parts = others[: site.start], quaternion * jnp.exp(log_radius), others[site.start :]
    return jnp.concatenate([part for part in parts if len(part)]), 4 * log_radius + _LOG_SPHERE_AREA - np.log(
        2
    )


class CollapsedData(NamedTuple):
    """One problem of a `CollapsedDensity`."""

    views: Tensor  # (r, k, 2)
    standardization: Standardization


@dataclass(frozen=True)
class CollapsedDensity:
    """The `Density.log_density` of `view_count` views, with the shape integrated out, for one problem.

    Each camera after the first is relative to the first. The first is relative to the frame of the symmetry,
    and comes last, unless the density does not depend on it.
    """

    program: Program
    structure: Structure
    view_count: int
    is_sampled: bool = (
        False  # Whether a nonlinear integral over the shape is estimated, and not approximated.
    )

    @property
    def has_radius(self) -> bool:
        """Whether the length of a quaternion is a coordinate."""
        return not (self.structure.rotation and self.structure.rotation.has_normal_radius)

    @property
    def camera_count(self) -> int:
        """The number of cameras in a point."""
        is_first_omitted = self.structure.symmetry.rotation_count == 3 and self.view_count > 1
        return self.view_count - is_first_omitted if self.structure.rotation else 0

    @property
    def space(self) -> Space:
        """The coordinates of a point."""
        view_size = self.program.view_size - bool(self.structure.rotation) * (4 - self.has_radius)
        object_size = self.program.object_size - 3 * self.program.num_points
        return Space(self.structure.symmetry.has_mirror, object_size + self.view_count * view_size)

    @property
    def size(self) -> int:
        """The number of coordinates of a point."""
        return 3 * self.camera_count + self.space.unbounded

    def extract_unbounded(self, stored: FloatArray, last: FloatArray) -> FloatArray:
        """Return unbounded coordinates from positions for a `stored` view and for the `last` view."""
        size, views = (
            self.program.object_size,
            [*(np.roll(stored, i + 1, 0) for i in range(self.view_count - 1)), last],
        )
        others = np.delete(last[:, :size], self.program.get_shape_columns() or [], 1)
        return np.hstack(
            [
                others,
                *(extract_unbounded(x[:, size:], self.structure.rotation, self.has_radius) for x in views),
            ]
        )

    def __call__(self, points: Array, data: CollapsedData) -> Array:
        """Return the log density at `points` (d, ...). The axes that follow those of `data` have length 1."""
        views = data.views.reshape(data.views.shape[:3])
        standardization = Standardization(*(x.reshape(len(x)) for x in data.standardization))
        columns, noise = points.reshape(len(points), -1), None
        if self.is_sampled:
            # Every point is new, so its hash is an independent seed.
            noise = jax.vmap(lambda x: jax.random.normal(derive_key(x), (views.shape[1], 3)), 1, -1)(columns)
        is_dense = noise is not None or not self.structure.is_separable
        block_size = tuning.PROGRAM_DENSE_BLOCK_SIZE if is_dense else tuning.PROGRAM_BLOCK_SIZE
        values = map_last_axis(
            partial(self._evaluate_point, views, standardization), columns, noise, block_size=block_size
        )
        return jnp.where(jnp.isnan(values), -np.inf, values).reshape(points.shape[1:])

    def _evaluate_point(
        self, views: Array, standardization: Standardization, point: Array, noise: Array | None
    ) -> Array:
        program, site, shape_columns = self.program, self.structure.rotation, self.program.get_shape_columns()
        assert shape_columns
        unbounded = standardization.center + standardization.spread * point[3 * self.camera_count :]
        others, rows = jnp.split(unbounded, [program.object_size - 3 * program.num_points])
        rows, log_factor = (
            rows.reshape(self.view_count, len(rows) // self.view_count),
            jnp.log(standardization.spread).sum(),
        )

        def build_object(shape: Array) -> Array:
            parts = others[: shape_columns.start], shape.ravel(), others[shape_columns.start :]
            return jnp.concatenate([part for part in parts if len(part)])

        if site:
            quaternions, log_density = self._compute_quaternions(
                point[: 3 * self.camera_count].reshape(-1, 3).T
            )
            quaternions = jnp.stack(site.encode(quaternions))
            (latents, log_volume), (negated, _) = (
                assemble_latents(rows.T, x, site, self.has_radius) for x in (quaternions, -quaternions)
            )
            rows, log_factor = latents.T, log_factor + log_density
            if self.has_radius:
                # Both signs of a quaternion have one likelihood, so their priors add.
                latents = build_object(jnp.zeros((program.num_points, 3)))
                priors = [
                    program.map_views(latents[None], x, views, np.ones(len(views)))[0].view
                    for x in (rows, negated.T)
                ]
                log_factor += (log_volume + jnp.logaddexp(*priors) - priors[0]).sum()
            else:
                # This cancels the standard normal density at a length of 1.
                log_factor += self.view_count * (0.5 + 2 * np.log(2 * np.pi))

        def compute_terms(shape: Array, views: Array) -> tuple[Array, Array]:
            terms, _ = program.map_views(build_object(shape)[None], rows, views, np.ones(len(views)))
            return terms.shared[0] + terms.object[0] + terms.view.sum(), terms.likelihood.sum()

        return log_factor + collapse.integrate_shape(compute_terms, views, self.structure, noise)

    def _compute_quaternions(self, angles: Array) -> tuple[Vector, Array]:
        """Return the quaternions' entries (r,) at `angles` (3, cameras), and their log density."""
        symmetry, relative_count = self.structure.symmetry, self.view_count - 1
        quaternions, densities = angles_to_quaternion(angles)
        factors, identity = list(densities), np.eye(4)[0]
        relative = [
            jnp.concatenate([jnp.full(1, one), x[:relative_count]])
            for one, x in zip(identity, quaternions, strict=True)
        ]
        if self.camera_count == relative_count:
            return relative, jnp.log(reduce(jnp.multiply, factors))
        # Each factor has a mean of 1 over a symmetry, so it keeps the integral and removes copies of a mode.
        azimuth, slant, roll = angles[:, -1]
        if symmetry.rotation_count:
            concentration = tuning.PROGRAM_GAUGE_CONCENTRATION
            factors.append(jnp.exp(concentration * (sincos(azimuth + roll)[1] - 1)) / i0e(concentration))
        if symmetry.has_half_turn:
            factors.append(2 * jax.nn.sigmoid(-tuning.PROGRAM_GAUGE_STEEPNESS * slant))
        first = multiply_quaternions([x[-1] for x in quaternions], symmetry.frame)
        return multiply_quaternions(relative, first), jnp.log(reduce(jnp.multiply, factors))
