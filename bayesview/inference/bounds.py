"""Upper bounds on the evidence in the isotropic world, which exclude most objects of a large gallery.

    log P(T) <= log N(T; 0, I) + sum_{i=1..3} max_h [e_i h / (1 + h) - rows log(1 + h)] / 2

No poses explain more than a rank-3 fit. The e_i are the leading eigenvalues of the views' Gram matrix, and
each h is an eigenvalue of the shape's posterior precision less I. With s the sum of the squared gains, the
three h lie in (2/3, 1), (1/2, 1) and (0, 2/3) times s. Views are in the standard form of `inference.units`.
"""

from typing import NamedTuple

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.density.gram import build_measurement_matrix, compute_log_noise_density


def compute_log_evidence_bound(views: FloatArray, gains: FloatArray) -> FloatArray:
    """Return an upper bound (...,) on log P(T) of `views` (..., views, rows, 2) with `gains` (views,)."""
    matrix = build_measurement_matrix(views)
    gram = matrix.mT @ matrix if matrix.shape[-1] < matrix.shape[-2] else matrix @ matrix.mT
    shape_bound = _bound_shape_integral(np.linalg.eigvalsh(gram), gains, views.shape[-2])
    return compute_log_noise_density(views) + shape_bound


def _bound_shape_integral(eigenvalues: FloatArray, gains: FloatArray, num_rows: int) -> FloatArray:
    """Return the sum in the module's formula, for ascending `eigenvalues` (..., n)."""
    leading = np.concatenate([np.zeros((*eigenvalues.shape[:-1], 3)), eigenvalues], -1)[..., -3:]
    lower, upper = (gains**2).sum() * np.array([[0, 1 / 2, 2 / 3], [2 / 3, 1, 1]])
    optimum = np.clip(leading / num_rows - 1, lower, upper)
    return (leading * optimum / (1 + optimum) - num_rows * np.log1p(optimum)).sum(-1) / 2


class Screen(NamedTuple):
    """A looser bound on log P(T, V) for many objects, from one matrix product.

    A rank-3 fit to stored views and target either leaves the target's residual outside the stored views'
    leading subspace, or rotates that subspace and fits them worse. The smallest total cost is at least the
    smaller eigenvalue of a 2 x 2 matrix.
    """

    basis: FloatArray  # (objects, 3, rows): the leading subspace.
    gaps: FloatArray  # (objects, 3): its eigenvalues less the fourth, in ascending order.
    upper_bound: FloatArray  # (objects,): the bound for a target inside the subspace.

    @classmethod
    def from_views(cls, views: FloatArray, gains: FloatArray) -> "Screen":
        """Return the screen of stored `views` (objects, views, rows, 2). `gains` ends with the target's."""
        num_rows = views.shape[-2]
        padded = np.pad(build_measurement_matrix(views), ((0, 0), (0, max(4 - num_rows, 0)), (0, 4)))
        vectors, singular_values, _ = np.linalg.svd(padded, full_matrices=False)
        eigenvalues = singular_values[:, 3::-1] ** 2
        upper_bound = compute_log_noise_density(views) + _bound_shape_integral(eigenvalues, gains, num_rows)
        gaps = eigenvalues[:, 1:] - eigenvalues[:, :1] + 1e-12
        return cls(vectors[:, :num_rows, 2::-1].mT, gaps, upper_bound - num_rows * np.log(2 * np.pi))

    def compute_misfit(self, targets: FloatArray) -> FloatArray:
        """Return what to subtract (targets, objects) from the bound for `targets` (targets, rows, 2)."""
        x, y = (targets[..., axis] @ self.basis.transpose(1, 2, 0) for axis in range(2))
        projected = x * x + y * y
        residual = np.maximum((targets**2).sum((1, 2))[:, None] - projected.sum(0), 0)
        min_gap = self.gaps[:, 0]
        trace = residual + min_gap + np.einsum("amn,na->mn", projected, min_gap[:, None] / self.gaps)
        determinant = residual * min_gap
        return determinant / (trace + np.sqrt(np.maximum(trace**2 - 4 * determinant, 0)))
