"""Adaptive mixtures of Student t distributions over poses.

    q(x) = sum_c weight_c * prod_g t(z_cg; nu) / det L_c,    z_c = L_c^-1 (x - mean_c)

A point x is the (azimuth, slant, roll) of each camera, then any unbounded coordinates. Each group g of three
coordinates has its own t distribution, because usually a single view is in the tail.

A component covers one period of every angle, centered on its mean, and a draw outside that window has
weight zero. In a mirrored `Space` the window holds only the nearer of each point and its depth reflection.
The functions from `sample_mixture` on run only inside kernels.
"""

from functools import cache, lru_cache, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from scipy.special import gammaln, ndtr, ndtri
from scipy.stats import chi2, qmc

from bayesview.backend.types import FloatArray, Tensor
from bayesview.density.interface import Space
from bayesview.geometry.algebra import dot, get_namespace, multiply_small, rsqrt, sum_terms, wrap_angle
from bayesview.geometry.factorizations import factorize_cholesky, invert_lower
from bayesview.inference import tuning
from bayesview.inference.modes.newton import Mode
from bayesview.inference.weights import resample_systematic, thin_draws


class Mixture(NamedTuple):
    """One mixture for each problem."""

    weight: Tensor  # (problems, components)
    mean: Tensor  # (problems, components, d)
    scale_tril: Tensor  # (problems, components, d, d)
    support: Tensor  # (problems, components): the effective number of draws behind each component


def compute_laplace_mass(modes: Mode) -> Tensor:
    """Return the log mass of each of `modes` under its Gaussian approximation."""
    xp = get_namespace(modes.position)
    widths = np.sqrt(2 * np.pi) * xp.diagonal(modes.scale_tril, axis1=-2, axis2=-1)
    return xp.nan_to_num(modes.log_density + xp.log(widths).sum(-1), nan=-1e30, neginf=-1e30)


def sum_laplace_masses(modes: Mode, space: Space) -> FloatArray:
    """Return the log of the total mass (problems,) of the distinct `modes` and of their reflections."""
    multiplicity = np.maximum(_match_modes(modes, space).sum(1), 1) / (1 + space.mirrored)
    return np.logaddexp.reduce(compute_laplace_mass(modes) - np.log(multiplicity), 1)


def _match_modes(modes: Mode, space: Space) -> Tensor:
    """Return whether mode j of each problem lies within mode i, as an array (problems, i, j)."""
    xp = get_namespace(modes.position)
    offsets = [x[:, None] - x[:, :, None] for x in xp.moveaxis(modes.position, -1, 0)]
    reflection = space.mirrored * np.pi * xp.round(offsets[0] / np.pi)
    offsets = [
        wrap_angle(x - reflection) if periodic else x
        for x, periodic in zip(offsets, space.is_periodic(len(offsets)), strict=True)
    ]
    distances = sum_terms(x**2 for x in _multiply_lower(invert_lower(modes.scale_tril), offsets))
    return distances < tuning.MIXTURE_MERGE_DISTANCE**2


def build_mixture(modes: Mode, component_count: int, space: Space, seed: int = 0) -> tuple[Mixture, Tensor]:
    """Return a mixture on the heaviest distinct `modes` (problems, starts), and the mass that it omits.

    The omitted fraction counts the modes without a component, and a part of those that only one start
    reached, which indicate others that none did. Spare components are scattered round the heavy modes.
    """
    xp, (problem_count, start_count, size) = get_namespace(modes.position), modes.position.shape
    rows, slots = np.arange(problem_count)[:, None], np.arange(component_count)
    log_mass = compute_laplace_mass(modes)
    mass = xp.exp(log_mass - log_mass.max(1, keepdims=True))

    is_same, is_earlier = _match_modes(modes, space), np.tri(start_count, k=-1, dtype=bool).T
    is_heavier = (mass[:, :, None] > mass[:, None]) | ((mass[:, :, None] == mass[:, None]) & is_earlier)
    mass = xp.where((is_same & is_heavier).any(1), 0, mass)

    order = xp.argsort(-mass, axis=1, stable=True)
    sorted_mass = mass[rows, order]
    mode_count, heavy_count = (
        (sorted_mass[:, :component_count] > threshold).sum(1, keepdims=True)
        for threshold in (tuning.MIXTURE_MIN_MODE_MASS, tuning.MIXTURE_HEAVY_MODE_MASS)
    )
    rank = xp.where(slots < mode_count, slots, (slots - mode_count) % heavy_count)
    weight = sorted_mass[rows, rank] ** tuning.MIXTURE_INITIAL_POWER / (rank[..., None] == rank[:, None]).sum(
        -1
    )
    position, scale_tril = modes.position[rows, order[rows, rank]], modes.scale_tril[rows, order[rows, rank]]
    scatter = tuning.MIXTURE_SCATTER * np.random.default_rng(seed).standard_normal((component_count, 1, size))
    mean = position + (slots >= mode_count)[..., None] * (scale_tril * scatter).sum(-1)

    singleton_mass = (mass * (is_same.sum(2) == 1)).sum(1) * (start_count > 2)
    omitted = sorted_mass[:, component_count:].sum(1) + tuning.MIXTURE_SINGLETON_FRACTION * singleton_mass
    return Mixture(weight / weight.sum(1, keepdims=True), mean, scale_tril, 0 * weight), omitted / mass.sum(1)


@lru_cache(maxsize=64)
def generate_standard_draws(size: int, draw_count: int, *seed: int) -> FloatArray:
    """Return scrambled Sobol points (rounds, size + 1, draws): standard t draws, then one uniform row."""
    group_count, round_count = -(-size // 3), tuning.MIXTURE_ROUNDS_PER_LAUNCH
    engine = qmc.Sobol(group_count + size + 1, rng=np.random.default_rng(seed))
    uniform = engine.random(round_count * draw_count).T + 2.0**-31
    normal = ndtri(uniform[:-1])
    radii = np.interp(normal[:group_count], *_tabulate_radii())
    draws = np.concatenate([normal[group_count:] * np.repeat(radii, 3, axis=0)[:size], uniform[-1:]])
    return np.ascontiguousarray(draws.reshape(size + 1, round_count, draw_count).swapaxes(0, 1))


@cache
def _tabulate_radii() -> tuple[FloatArray, FloatArray]:
    """Return normal scores, and the factor that turns a normal draw into a t draw at each. Error: 1e-6."""
    scores, dof = np.linspace(-6.2, 6.2, 4096), tuning.MIXTURE_DEGREES_OF_FREEDOM
    return scores, np.sqrt(dof / chi2.ppf(ndtr(scores), dof))


def sample_mixture(space: Space, mixture: Mixture, standard: Tensor) -> tuple[Tensor, Tensor]:
    """Transform `standard` draws (d, draws) into points (d, problems, draws).

    Also returns the proposal density (problems, draws), which is zero outside the source's window.
    """
    problem_count, _, size = mixture.mean.shape
    source = _assign_blocks(mixture, standard.shape[1])
    rows = np.arange(problem_count)[:, None]
    mean, scale_tril, precision = optimization_barrier(
        (
            mixture.mean[rows, source],
            mixture.scale_tril[rows, source],
            _get_precisions(mixture)[rows, source],
        )
    )
    offsets = optimization_barrier(_multiply_lower(scale_tril, standard.reshape(size, source.shape[1], -1)))
    limits = np.where(space.is_periodic(size), np.pi, tuning.MIXTURE_MAX_OFFSET)
    is_inside = reduce(
        jnp.logical_and, (jnp.abs(x) < limit for x, limit in zip(offsets, limits, strict=True))
    )
    if space.mirrored:
        is_inside &= ~_is_nearer_reflection(space, offsets, precision)
    points = jnp.stack([x + mean[..., i, None] for i, x in enumerate(offsets)])
    points, is_inside = optimization_barrier((points.reshape(size, problem_count, -1), is_inside))
    return points, evaluate_mixture(space, mixture, points) * is_inside.reshape(problem_count, -1)


def evaluate_mixture(space: Space, mixture: Mixture, points: Tensor) -> Tensor:
    """Return the density (problems, draws) at `points` (d, problems, draws) of a round of that many draws."""
    source, components = _assign_blocks(mixture, points.shape[2]), np.arange(mixture.weight.shape[1])
    fractions = optimization_barrier((source[:, None] == components[:, None]).sum(-1) / source.shape[1])
    densities = _evaluate_components(mixture, _compute_offsets(space, mixture, points))
    return sum_terms(fractions[:, c, None] * densities[:, c] for c in components) / (1 + space.mirrored)


def _assign_blocks(mixture: Mixture, draw_count: int) -> Tensor:
    """Return the component (problems, blocks) from which each block of `draw_count` draws comes."""
    block_count = draw_count // tuning.MIXTURE_BLOCK_SIZE
    return resample_systematic(mixture.weight**tuning.MIXTURE_SAMPLING_POWER, block_count, 0.5)


def adapt_mixture(
    space: Space, mixture: Mixture, points: Tensor, weights: Tensor, uniform: Tensor
) -> Mixture:
    """Take one expectation-maximization step toward `points` with normalized `weights` (problems, draws).

    Each component moves in proportion to its effective number of draws. `uniform` (draws,) thins them.
    """
    size, group_size = len(points), tuning.MIXTURE_THINNING
    points = thin_draws(points, weights, group_size, uniform[: len(uniform) // group_size])
    points, weights = optimization_barrier((points, sum_terms(jnp.split(weights, group_size, -1))))
    offsets = optimization_barrier(_compute_offsets(space, mixture, points))
    densities = _evaluate_components(mixture, offsets)
    shares = densities * mixture.weight[..., None]
    shares = optimization_barrier(shares * (weights / (sum_terms(shares.swapaxes(0, 1)) + 1e-30))[:, None])

    augmented = optimization_barrier(jnp.stack([*offsets, jnp.ones_like(shares)], 2))
    moments = _sum_outer_products(optimization_barrier(augmented * shares[:, :, None]), augmented)
    mass = moments[..., size, size] + 1e-8
    effective_size = mass**2 / ((shares**2).sum(-1) + 1e-12)
    rate = effective_size / (effective_size + mixture.support + size)
    moments = moments * (rate / mass)[..., None, None]
    shift = moments[..., size, :size]
    scale_tril = factorize_cholesky(
        tuning.MIXTURE_INFLATION * (moments[..., :size, :size] - shift[..., None] * shift[..., None, :])
        + (1.001 - rate)[..., None, None] * multiply_small(mixture.scale_tril, mixture.scale_tril.mT),
    )
    trust = 1 / (1 + tuning.MIXTURE_WEIGHT_PRIOR_DRAWS * (weights**2).sum(-1, keepdims=True))
    adapted = Mixture(
        weight=trust * mass + (1 - trust) * mixture.weight + tuning.MIXTURE_MIN_WEIGHT,
        mean=mixture.mean + shift,
        scale_tril=jnp.where(jnp.isnan(scale_tril[..., -1:, -1:]), mixture.scale_tril, scale_tril),
        support=tuning.MIXTURE_SUPPORT_DECAY * (mixture.support + effective_size),
    )
    return _relocate_lightest(adapted, points, weights, densities)


def _sum_outer_products(first: Tensor, second: Tensor) -> Tensor:
    """Return `first @ second.mT` for (..., d, draws). On a CPU this form is twice as fast for small d."""
    blocks = zip(jnp.split(first, 8, -1), jnp.split(second, 8, -1), strict=True)
    partial_sums = optimization_barrier(sum_terms(a[..., None, :] * b[..., None, :, :] for a, b in blocks))
    return partial_sums @ jnp.ones(partial_sums.shape[-1])


def _relocate_lightest(mixture: Mixture, points: Tensor, weights: Tensor, densities: Tensor) -> Mixture:
    """Move the lightest component to the heaviest of `points`, if its weight shows a gap in the coverage."""
    rows, heaviest = np.arange(len(weights)), weights.argmax(-1)
    weight, parent = weights[rows, heaviest], densities[rows, :, heaviest].argmax(-1)
    low, high = tuning.MIXTURE_RELOCATION_WEIGHTS
    new = Mixture(
        jnp.minimum(weight, high), points[:, rows, heaviest].T, mixture.scale_tril[rows, parent], 0 * weight
    )
    is_lightest = np.arange(densities.shape[1]) == mixture.weight.argmin(-1)[:, None]
    is_replaced = is_lightest & (weight[:, None] > jnp.maximum(mixture.weight / 2, low))
    return jax.tree.map(
        lambda new, old: jnp.where(jnp.expand_dims(is_replaced, range(2, old.ndim)), new[:, None], old),
        new,
        mixture,
    )


def _compute_offsets(space: Space, mixture: Mixture, points: Tensor) -> list[Tensor]:
    """Return d arrays (problems, components, draws): `points` minus each mean, in that component's window."""
    is_periodic = space.is_periodic(len(points))
    offsets = [x[:, None] - mixture.mean[..., i, None] for i, x in enumerate(points)]
    offsets = [wrap_angle(x) if periodic else x for x, periodic in zip(offsets, is_periodic, strict=True)]
    if not space.mirrored:
        return offsets
    shift = jnp.where(_is_nearer_reflection(space, offsets, _get_precisions(mixture)), np.pi, 0.0)
    return [
        x - jnp.where(x > 0, shift, -shift) if periodic else x
        for x, periodic in zip(offsets, is_periodic, strict=True)
    ]


def _evaluate_components(mixture: Mixture, offsets: list[Tensor]) -> Tensor:
    """Return each component's density (problems, components, draws) at its `offsets`."""
    dof = tuning.MIXTURE_DEGREES_OF_FREEDOM
    sizes = np.minimum(len(offsets) - np.arange(0, len(offsets), 3), 3)
    peak = np.prod(np.exp(gammaln((dof + sizes) / 2) - gammaln(dof / 2)) / (np.pi * dof) ** (sizes / 2))
    inverse = invert_lower(mixture.scale_tril)
    inverse, peak = optimization_barrier(
        (inverse / dof**0.5, peak * jnp.diagonal(inverse, axis1=-2, axis2=-1).prod(-1))
    )
    whitened = _multiply_lower(inverse, offsets)
    bases = [1 + dot(whitened[i : i + 3], whitened[i : i + 3]) for i in range(0, len(whitened), 3)]
    falloff = reduce(jnp.multiply, bases) ** ((dof + 3) // 2)
    if sizes[-1] < 3:
        falloff *= rsqrt(bases[-1]) ** int(3 - sizes[-1])
    return optimization_barrier(peak[..., None] / falloff)


def _get_precisions(mixture: Mixture) -> Tensor:
    """Return the inverse marginal variance (problems, components, d) of each coordinate."""
    return optimization_barrier(1 / (mixture.scale_tril**2).sum(-1))


def _is_nearer_reflection(space: Space, offsets: list[Tensor], precisions: Tensor) -> Tensor:
    """Return whether `offsets` are nearer to a component's depth reflection than to the component."""
    angles = np.flatnonzero(space.is_periodic(len(offsets)))
    return sum_terms(precisions[..., i, None] * (jnp.abs(offsets[i]) - np.pi / 2) for i in angles) > 0


def _multiply_lower(matrix: Tensor, vector: Tensor) -> list[Tensor]:
    """Multiply lower triangular matrices (..., d, d) by vectors (d, ..., draws)."""
    return [sum_terms(matrix[..., i, j, None] * vector[j] for j in range(i + 1)) for i in range(len(vector))]
