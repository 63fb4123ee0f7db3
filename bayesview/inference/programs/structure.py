"""What the fast integrators can use of a program, read from its density at draws from its prior.

The tests see only values of the density, so they do not depend on how the program is written:

    quadratic in the shape M     f(M + 2D) - 3 f(M + D) + 3 f(M) - f(M - D) = 0
    separable                    the curvature of f is one 3 x 3 matrix for every contrast of the points
    symmetric under Q in O(3)    f(M Q, camera Q) = f(M, camera)
"""

from enum import Enum, auto
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.spatial.transform import Rotation

from bayesview.backend.types import FloatArray, Tensor
from bayesview.geometry.algebra import Vector
from bayesview.geometry.rotations import multiply_quaternions, quaternion_to_camera_entries
from bayesview.inference import tuning
from bayesview.inference.programs.density import Level, Program
from bayesview.inference.programs.kernels import ViewTerms, evaluate_positions, sample_positions

HALF_ROLL = np.array([0.0, 0.0, 0.0, 1.0])
"""The quaternion that, as a left factor, negates a camera."""


class RotationSite(NamedTuple):
    """A site of each view that is a quaternion of any length and sign."""

    start: int  # Its first coordinate among those of a view.
    is_scalar_last: bool
    is_inverse: bool  # Whether the camera is the first two columns of its matrix, and not the first two rows.
    has_normal_radius: bool = False  # Whether its length and sign are those of a standard normal vector.

    def encode(self, quaternion: Vector) -> Vector:
        """Return the site's entries for the entries of a `quaternion` that has its scalar first."""
        scalar, *vector = quaternion
        vector = [-x for x in vector] if self.is_inverse else vector
        return [*vector, scalar] if self.is_scalar_last else [scalar, *vector]

    def decode(self, view_latents: Tensor) -> FloatArray:
        """Return the quaternions (..., 4), scalar first, in `view_latents` (..., view_size)."""
        return view_latents[..., self.start : self.start + 4] @ np.array(self.encode(np.eye(4)))


class Linearity(Enum):
    """How the density depends on the site `shape`, given the other latents."""

    EXACT = auto()  # It is Gaussian.
    APPROXIMATE = auto()  # The prior and the noise are Gaussian, and the mean of a view is nearly linear.
    NONE = auto()


class Symmetry(NamedTuple):
    """The transformations of the shape and of all cameras that leave the density unchanged."""

    rotation_count: int = 0  # 3 for all rotations, and 1 for those about the z axis of `frame`.
    frame: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)  # A quaternion.
    has_mirror: bool = False  # The reflection of that z axis.
    has_half_turn: bool = False  # The rotation by pi about the x axis of `frame`.


class Structure(NamedTuple):
    """The properties of a program that hold for both stored views and targets."""

    linearity: Linearity = Linearity.NONE
    is_separable: bool = False  # For complete views.
    is_translation_invariant: bool = False  # Whether the likelihood ignores the centroid of the shape.
    rotation: RotationSite | None = None
    symmetry: Symmetry = Symmetry()


def analyze_program(program: Program, view: FloatArray) -> Structure:
    """Return the structure of `program`, from its density at views that resemble `view` (k, 2)."""
    if not program.get_shape_columns():
        return Structure()
    probe = _Probe(program, view)
    rotation, linearity = probe.find_rotation(), probe.find_linearity()
    shifted = probe.replace_shapes(probe.shapes + probe.directions[:, :1])
    is_invariant = _are_equal(probe.evaluate(shifted).likelihood, probe.terms.likelihood)
    if linearity is Linearity.NONE:
        return Structure(linearity, False, is_invariant, rotation)
    symmetry = probe.find_symmetry(rotation) if rotation else Symmetry()
    return Structure(linearity, probe.is_separable(linearity, is_invariant), is_invariant, rotation, symmetry)


def _are_equal(first: Tensor, second: Tensor, tolerance: float = tuning.PROGRAM_STRUCTURE_TOL) -> bool:
    """Return whether all entries are finite, and differ by under `tolerance` times their size."""
    first, second = np.asarray(first), np.asarray(second)
    return bool(
        np.isfinite(first).all()
        and (np.abs(first - second) <= tolerance * (np.abs(first) + np.median(np.abs(first)))).all()
    )


class _Probe:
    """A program's density at prior draws. Terms are (kinds of view, draws)."""

    def __init__(self, program: Program, view: FloatArray) -> None:
        self.rng, self.program, count = np.random.default_rng(0), program, tuning.PROGRAM_PROBE_DRAWS
        visible = view[~np.isnan(view)]
        center, spread = (visible.mean(), visible.std() or 1.0) if visible.size else (0.0, 1.0)
        self.view = np.where(np.isnan(view), center + spread * self.rng.standard_normal(view.shape), view)
        self.view_direction = spread * self.rng.standard_normal(view.shape)
        self.variants = list(dict.fromkeys([program, program.with_target()]))
        self.positions = sample_positions(self.variants[-1], self.view, count, self.rng)
        self.shapes = self.positions[:, program.get_shape_columns()].reshape(count, -1, 3)
        self.directions = self.shapes - np.roll(self.shapes, 1, 0)
        self.terms = self.evaluate(self.positions)

    def evaluate(self, positions: FloatArray, view: FloatArray | None = None) -> ViewTerms:
        view = self.view if view is None else view
        return ViewTerms._make(np.stack([evaluate_positions(x, view, positions) for x in self.variants], 1))

    def replace_shapes(self, shapes: FloatArray) -> FloatArray:
        positions = self.positions.copy()
        positions[:, self.program.get_shape_columns()] = shapes.reshape(len(positions), -1)
        return positions

    def evaluate_shapes(self, shapes: FloatArray, view: FloatArray | None = None) -> FloatArray:
        """Return the three terms of the density at `shapes`."""
        return np.array(self.evaluate(self.replace_shapes(shapes), view)[:3])

    def transform_positions(
        self, site: RotationSite, rotation: Rotation, sign: float = 1.0, radius: float = 1.0
    ) -> FloatArray:
        """Multiply shapes and cameras by `sign` * `rotation`, and quaternions also by `radius`."""
        positions, size = (
            self.replace_shapes(sign * self.shapes @ rotation.as_matrix()),
            self.program.object_size,
        )
        quaternion = multiply_quaternions(
            site.decode(positions[:, size:]).T, rotation.as_quat(scalar_first=True)
        )
        quaternion = multiply_quaternions(HALF_ROLL, quaternion) if sign < 0 else quaternion
        positions[:, size + site.start : size + site.start + 4] = radius * np.transpose(
            site.encode(quaternion)
        )
        return positions

    def evaluate_view_slope(self, positions: FloatArray) -> FloatArray:
        """Return a difference of likelihoods, which under Gaussian noise is linear in the mean of a view."""
        return np.subtract(
            *(self.evaluate(positions, self.view + sign * self.view_direction).likelihood for sign in (1, -1))
        )

    def find_rotation(self) -> RotationSite | None:
        """Return the site that rotates the shape into a view, if there is one."""
        expected, rotation = self.evaluate_view_slope(self.positions), Rotation.random(rng=self.rng)
        for latent, columns in self.program.get_columns().items():
            if latent.level is not Level.VIEW or prod(latent.shape) != 4 or not all(latent.is_present):
                continue
            for flags in np.ndindex(2, 2):
                site = RotationSite(columns.start - self.program.object_size, *map(bool, flags))
                scaled = self.evaluate(self.transform_positions(site, Rotation.identity(), radius=-2.0))
                if _are_equal(scaled.likelihood, self.terms.likelihood) and _are_equal(
                    self.evaluate_view_slope(self.transform_positions(site, rotation)), expected
                ):
                    change = -1.5 * (self.positions[:, columns] ** 2).sum(1)
                    return site._replace(
                        has_normal_radius=_are_equal(scaled.view_prior, self.terms.view_prior + change)
                    )
        return None

    def find_linearity(self) -> Linearity:
        """Return how the density depends on the shape. An object's discrete latents give `NONE`."""
        if any(latent.support for latent in self.program.get_columns()):
            return Linearity.NONE
        a, b, c, d = (self.evaluate_shapes(self.shapes + i * self.directions) for i in range(-1, 3))
        if not (_are_equal((d + 3 * b)[0], (3 * c + a)[0]) and _are_equal(a[1], d[1])):
            return Linearity.NONE
        if _are_equal((d + 3 * b)[2], (3 * c + a)[2]):
            return Linearity.EXACT

        def compute_view_curvature(positions: FloatArray, offset: int) -> FloatArray:
            values = [
                self.evaluate(positions, self.view + (offset + i) * self.view_direction).likelihood
                for i in range(3)
            ]
            return values[0] - 2 * values[1] + values[2]

        origin, far, step = self.replace_shapes(0 * self.shapes), self.positions, tuning.PROGRAM_PROBE_STEP
        if not _are_equal(
            compute_view_curvature(far, 0), compute_view_curvature(origin, -2), tuning.PROGRAM_CURVATURE_TOL
        ):
            return Linearity.NONE
        # The difference is off the ray from the origin, along which even an absolute value is linear.
        near = (self.replace_shapes(step * x) for x in (self.directions + self.shapes, self.directions))
        origin, far, ahead, behind = map(self.evaluate_view_slope, (origin, far, *near))
        linear = (ahead - behind) / step
        is_near = (
            np.abs(far - origin - linear).mean() < tuning.PROGRAM_MAX_NONLINEARITY * np.abs(linear).mean()
        )
        return Linearity.APPROXIMATE if is_near else Linearity.NONE

    def is_separable(self, linearity: Linearity, is_translation_invariant: bool) -> bool:
        """Return whether all contrasts have one curvature, which the centroid shares unless it is ignored."""
        count, is_exact = self.program.num_points, linearity is Linearity.EXACT
        if count < 4:  # The kernels measure the curvature along three contrasts.
            return False
        evaluate = partial(self.evaluate_shapes, view=self.view * is_exact)
        center, step = evaluate(0 * self.shapes), 1 if is_exact else tuning.PROGRAM_PROBE_STEP

        def compute_curvature(directions: FloatArray) -> FloatArray:
            return (evaluate(step * directions) + evaluate(-step * directions) - 2 * center)[::2]

        basis = helmert(count, full=True)
        # Rows with equal scatter have equal curvature, if it is separable.
        rows = basis @ self.directions
        factors = [np.linalg.qr(x, "r") for x in (rows, rows[:, 1:])]
        prior, likelihood = (compute_curvature(basis[1:4].T @ factor) for factor in factors)
        expected = compute_curvature(self.directions)
        likelihood = likelihood if is_translation_invariant else prior
        return all(
            _are_equal(x[i], expected[i], tuning.PROGRAM_CURVATURE_TOL)
            for i, x in enumerate((prior, likelihood))
        )

    def find_symmetry(self, site: RotationSite) -> Symmetry:
        """Return the symmetries. Without an axis, the frame has typical cameras on its equator."""
        expected = np.sum(self.terms[:3], 0)

        def evaluate_rotation(rotation: Rotation, sign: float = 1.0) -> FloatArray:
            return np.sum(self.evaluate(self.transform_positions(site, rotation, sign))[:3], 0)

        def is_symmetric(frame: Rotation, vector: Tensor, sign: float = 1.0) -> bool:
            rotation = frame.inv() * Rotation.from_rotvec(vector) * frame
            return _are_equal(evaluate_rotation(rotation, sign), expected, tuning.PROGRAM_CURVATURE_TOL)

        frame, rotation_count = Rotation.identity(), 3
        if not all(is_symmetric(frame, axis) for axis in np.eye(3)):
            steps = map(Rotation.from_rotvec, tuning.PROGRAM_PROBE_STEP * np.eye(3))
            slopes = np.nan_to_num(
                [(evaluate_rotation(x) - evaluate_rotation(x.inv())).ravel() for x in steps]
            )
            frame = _align_axis(np.linalg.eigh(slopes @ slopes.T)[1][:, 0], 2)
            rotation_count = int(is_symmetric(frame, [0, 0, 1]))
        if not rotation_count:
            cameras = np.array(
                quaternion_to_camera_entries(site.decode(self.positions[:, self.program.object_size :]).T)
            )
            directions = np.cross(cameras[0], cameras[1], axis=0)
            frame = _align_axis(np.linalg.eigh(directions @ directions.T)[1][:, 2], 0)
        has_half_turn = rotation_count == 1 and is_symmetric(frame, [np.pi, 0, 0])
        quaternion = tuple(frame.as_quat(scalar_first=True).tolist())
        return Symmetry(rotation_count, quaternion, is_symmetric(frame, [0, 0, np.pi], -1.0), has_half_turn)


def _align_axis(axis: FloatArray, index: int) -> Rotation:
    """Return a rotation that takes `axis` to the coordinate axis `index`, whatever its sign and rounding."""
    axis = np.round(axis * np.sign(axis[np.abs(axis).argmax()]), 6) + 0.0
    return Rotation.align_vectors(np.eye(3)[index], axis)[0]
