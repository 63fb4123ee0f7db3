"""The world of individuals of one species, which deform between views and between recordings."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bayesview import models, validation
from bayesview.backend.types import FloatArray, IndexArray, Tensor
from bayesview.world.simulation import Simulation, SimulationSizes, simulate_objects


class LimbModel(NamedTuple):
    """A Gaussian model of the normal scores of the projected lengths between pairs of points."""

    pairs: IndexArray  # (pairs, 2)
    log_lengths: FloatArray  # (pairs,): the usual log length, against which a view's size is measured
    quantiles: FloatArray  # (pairs, levels): the log lengths, less the log size, at evenly spaced scores
    covariances: FloatArray  # (3, pairs, pairs): between individuals, recordings and frames


class PopulationCalibration(NamedTuple):
    """The map from the log likelihoods of shape and of limbs to log odds, fitted to held-out recordings."""

    weights: FloatArray  # (4,): of the gaps to the best object in shape and limbs, then of their compressions
    track_factor: float  # Multiplies the log odds of a long track.
    novelty: FloatArray  # (2, 2): for a view, then a long track, the slope and offset of a new one's log odds


@dataclass(frozen=True, eq=False, repr=False)
class PopulationWorld:
    """The generative model of view i of an individual, in one of its recordings, in the posture c:

        V = scale * exp(s) * (means[c] + D) A' + t,      (D, s) = identity + session + posture_i.

    Each of the three terms is a zero-mean vector of 3k + 1 entries: the x, then y, then z coordinates of the
    deviation D (k, 3), and last the log size s. `identity` and `session` are Gaussian. `posture` is Student
    t, and includes the tracker's errors. `BayesObserver()` learns this world from views that are not rigid.

    Parameters
    ----------
    means : ndarray of shape (postures, k, 3)
        The mean shape in each posture.
    identity_covariance, session_covariance : ndarray of shape (3k + 1, 3k + 1)
        The covariance between individuals, and between the recordings of one individual. If the latter is
        zero it counts as unknown, and a whole recording has the weight of one view.
    posture_covariances : ndarray of shape (postures, 3k + 1, 3k + 1)
        The scale matrix of a view's own deviation, in each posture.
    weights : ndarray of shape (postures,)
        The probability of each posture.
    scale : float
        The length in the views of a unit length of `means`.
    concentration : float
        The von Mises-Fisher concentration of the viewing direction round the z axis, or round either end
        of it if the means have no depth. The roll is uniform.
    degrees_of_freedom : float
        That of the Student t distribution.
    limbs, calibration : optional
        What learning adds: a model of limb lengths, and the map from log likelihoods to probabilities.
        Without them, probabilities follow from Bayes' rule alone.
    points : tuple of str, optional
        The names of the points, by which the points of a `Views` record are matched.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesview as bv
    >>> mean, unit = np.random.default_rng(0).standard_normal((1, 8, 3)), np.eye(25)
    >>> world = bv.PopulationWorld(mean, 0.01 * unit, 0.0004 * unit, 0.001 * unit[None], np.ones(1))
    >>> world
    PopulationWorld(8 points, 1 postures, scale=1, concentration=0)
    """

    means: FloatArray
    identity_covariance: FloatArray
    session_covariance: FloatArray
    posture_covariances: FloatArray
    weights: FloatArray
    scale: float = 1.0
    concentration: float = 0.0
    degrees_of_freedom: float = 8.0
    limbs: LimbModel | None = None
    calibration: PopulationCalibration | None = None
    points: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        count, point_count, _ = validation.validate_points(self.means, "means", 3).shape
        square = (3 * point_count + 1,) * 2
        for name, shape in {
            "means": (count, point_count, 3),
            "identity_covariance": square,
            "session_covariance": square,
            "posture_covariances": (count, *square),
            "weights": (count,),
        }.items():
            values = validation.validate_numbers(getattr(self, name), name)
            if values.shape != shape or not np.isfinite(values).all():
                raise ValueError(
                    f"{name} must be finite and have shape {shape}; its shape is {values.shape}."
                )
            object.__setattr__(self, name, values)
        if self.weights.min() <= 0 or not np.isclose(self.weights.sum(), 1):
            raise ValueError(f"weights must be positive and sum to 1, not {self.weights}.")
        for name in ("scale", "concentration", "degrees_of_freedom"):
            value = validation.validate_positive(getattr(self, name), name, name == "concentration")
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return (
            f"PopulationWorld({self.means.shape[1]} points, {len(self.weights)} postures, "
            f"scale={self.scale:.3g}, concentration={self.concentration:.3g})"
        )

    def __sklearn_clone__(self) -> Self:
        return self

    @property
    def mean(self) -> FloatArray:
        """The mean shape (k, 3) over the postures."""
        return np.tensordot(self.weights, self.means, 1)

    @property
    def posture_covariance(self) -> FloatArray:
        """The mean of `posture_covariances` over the postures."""
        return np.tensordot(self.weights, self.posture_covariances, 1)

    @property
    def is_flat(self) -> bool:
        """Whether the means have no depth. Such a shape is as likely to be seen from behind."""
        return not self.means[..., 2].any()

    @property
    def has_sessions(self) -> bool:
        """Whether `session_covariance` is known."""
        return bool(self.session_covariance.any())

    def model(
        self,
        views: Tensor | None = None,
        *,
        num_views: int = 3,
        num_points: int | None = None,
        num_targets: int = 0,
        recordings: Tensor | None = None,
    ) -> None:
        """Run `models.population`, the NumPyro program of one individual.

        Parameters
        ----------
        views : array, shape (r, k, 2), optional
            The views to condition on. By default they are sampled.
        num_views, num_points, num_targets : int
            As in `World.model`. The world fixes the number of points.
        recordings : array of int, shape (r,), optional
            The index of each view's recording. By default each view is a recording of its own.

        Examples
        --------
        >>> import numpy as np
        >>> from numpyro import handlers
        >>> import bayesview as bv
        >>> mean, unit = np.random.default_rng(0).standard_normal((1, 8, 3)), 0.001 * np.eye(25)
        >>> with handlers.trace() as sites, handlers.seed(rng_seed=0):
        ...     bv.PopulationWorld(mean, unit, unit, unit[None], np.ones(1)).model(recordings=[0, 0, 1])
        >>> sites["session"]["value"].shape
        (2, 25)
        """
        view_count = num_views if views is None else len(views)
        recordings = np.arange(view_count) if recordings is None else np.asarray(recordings)
        models.population(
            self.means,
            self.weights,
            compute_square_root(self.identity_covariance),
            compute_square_root(self.session_covariance),
            self.posture_covariances,
            views,
            recordings=recordings,
            is_target=np.arange(len(recordings)) >= len(recordings) - num_targets,
            scale=self.scale,
            concentration=self.concentration,
            is_two_sided=self.is_flat,
            degrees_of_freedom=self.degrees_of_freedom,
        )

    def simulate(
        self,
        num_objects: int = 10,
        *,
        num_points: int | None = None,
        num_views: int = 3,
        num_targets: int = 10,
        num_frames: int = 1,
        random_state: int | np.random.Generator | None = 0,
    ) -> Simulation:
        """Sample individuals, stored views and targets from `model`.

        Parameters
        ----------
        num_objects : int
            The number of individuals.
        num_points : int, optional
            As in `World.simulate`. It must be that of `means`.
        num_views, num_targets : int
            The numbers of stored recordings and of target recordings of each individual.
        num_frames : int
            The number of consecutive views that make one recording.
        random_state : int, numpy.random.Generator or None
            The seed.

        Returns
        -------
        Simulation
            The `groups` of its views are `np.arange(len(views)) // num_frames`, and likewise for targets.

        Examples
        --------
        >>> import numpy as np
        >>> import bayesview as bv
        >>> mean, unit = np.random.default_rng(0).standard_normal((1, 8, 3)), 0.001 * np.eye(25)
        >>> world = bv.PopulationWorld(mean, unit, unit, unit[None], np.ones(1))
        >>> world.simulate(4, num_views=3, num_frames=5).views.shape
        (60, 8, 2)
        """
        if num_points not in (None, self.means.shape[1]):
            raise ValueError(f"The world is for {self.means.shape[1]} points, not num_points={num_points}.")
        frame_count = validation.validate_count(num_frames, "num_frames")
        sizes = SimulationSizes(
            self.means.shape[1],
            frame_count * validation.validate_count(num_views, "num_views"),
            frame_count * validation.validate_count(num_targets, "num_targets", 0),
        )
        object_count, seed = validation.validate_count(num_objects, "num_objects"), random_state
        return simulate_objects(
            _RecordedWorld(self, frame_count), object_count, sizes, {}, validation.resolve_seed(seed)
        )


class _RecordedWorld(NamedTuple):
    """A `world` whose views come in recordings of `frame_count` frames."""

    world: PopulationWorld
    frame_count: int

    def model(self, *, num_views: int, num_points: int, num_targets: int) -> None:
        self.world.model(num_targets=num_targets, recordings=np.arange(num_views) // self.frame_count)


def compute_square_root(covariance: FloatArray) -> FloatArray:
    """Return L with L L' = `covariance`, which may be singular. Its columns are the modes, largest first."""
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(values, 0))[..., None, :])[..., ::-1]
