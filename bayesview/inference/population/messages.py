"""Views as Gaussian messages about a latent vector x, which add over the views that share x:

log p(views | x) = constant + shift' x - x' precision x / 2
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bayesview.backend.types import FloatArray, IndexArray
from bayesview.inference.population import tuning
from bayesview.inference.population.linear import LinearViews, PosedViews, linearize_views, project_postures
from bayesview.world.population import PopulationWorld


class Messages(NamedTuple):
    """Gaussian messages. Every array has a leading axis of messages."""

    precision: FloatArray  # (3k + 1, 3k + 1)
    shift: FloatArray  # (3k + 1,)
    constant: FloatArray

    def evaluate(self, latents: FloatArray) -> FloatArray:
        """Return the log likelihood (messages, m) of each of `latents` (m, 3k + 1)."""
        return self.constant[:, None] + np.vecdot(self.shift[:, None] - latents @ self.precision / 2, latents)

    def marginalize(self, covariance: FloatArray) -> "Messages":
        """Return the messages about x, where these are about x + e with e ~ N(0, `covariance`)."""
        if not covariance.any():
            return self
        result = Messages(*map(np.empty_like, self))
        for index, matrix in enumerate(np.eye(len(covariance)) + self.precision @ covariance):
            right_sides = np.column_stack([self.precision[index], self.shift[index]])
            factors, _, solved, _ = lapack.dgesv(matrix, right_sides)
            result.precision[index], result.shift[index] = (
                (solved[:, :-1] + solved[:, :-1].T) / 2,
                solved[:, -1],
            )
            result.constant[index] = self.constant[index] - np.log(np.abs(factors.diagonal())).sum() / 2
        return result._replace(
            constant=result.constant + np.vecdot(self.shift @ covariance, result.shift) / 2
        )

    def sum_by(self, index: IndexArray) -> "Messages":
        """Return the sum of the messages that have each value of `index`."""
        return Messages(*(sum_rows(leaf, index) for leaf in self))

    def compute_posterior(self, covariance: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the means and covariances of x, given each message and the prior N(0, `covariance`)."""
        precision, shift, _ = self.marginalize(covariance)
        return shift @ covariance, covariance - covariance @ precision @ covariance


class ViewPrecisions(NamedTuple):
    """Linearized views, with the precision of each given its individual and session."""

    linear: LinearViews
    precision: FloatArray  # (views, 2k, 2k)
    log_determinant: FloatArray

    @classmethod
    def from_posed(cls, world: PopulationWorld, posed: PosedViews) -> "ViewPrecisions":
        """Linearize `posed`, and invert the covariances of their own deviations."""
        linear = linearize_views(world, posed)
        return cls(linear, *linear.invert(project_postures(world, posed, linear)))

    def sum_by(self, index: IndexArray, weights: FloatArray) -> Messages:
        """Return the messages of the views that have each value of `index`, each view with its `weights`."""
        score = np.matvec(self.precision, self.linear.residual)
        constant = (self.log_determinant - np.vecdot(score, self.linear.residual)) / 2
        return Messages(
            self.linear.lift(self.precision, index, index.max() + 1, weights),
            sum_rows(weights[:, None] * self.linear.apply_transpose(score), index),
            sum_rows(weights * constant, index),
        )


def sum_rows(values: FloatArray, index: IndexArray, count: int | None = None) -> FloatArray:
    """Return the `count` sums of the rows of `values` that have each value of `index`."""
    count = index.max() + 1 if count is None else count
    matrix = sparse.csr_array((np.ones(len(index)), (index, np.arange(len(index)))), (count, len(index)))
    return np.reshape(matrix @ values.reshape(len(index), -1), (count, *values.shape[1:]))


def compute_frame_weights(world: PopulationWorld, recordings: IndexArray) -> FloatArray:
    """Return the weight of each view, which limits the total of its entry in `recordings`."""
    limit = tuning.MAX_EFFECTIVE_FRAMES if world.has_sessions else 1
    return np.minimum(1, limit / np.bincount(recordings)[recordings])


def renumber(index: IndexArray) -> IndexArray:
    """Return `index` with its distinct values replaced by 0, 1, ... in sorted order."""
    return np.unique(index, return_inverse=True)[1]


def split_by_index(world: PopulationWorld, index: IndexArray) -> list[IndexArray]:
    """Return the rows of `index` in batches of about the size of `split_views` that keep each value whole."""
    order = np.argsort(index, kind="stable")
    batch_size = max(tuning.BATCH_ELEMENTS // world.identity_covariance.size, 1)
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    return np.split(order, starts[np.flatnonzero(np.diff(starts // batch_size)) + 1])
