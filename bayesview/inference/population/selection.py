"""The choice between the rigid world and the population, for stored views that come with no world.

The rigid world stays unless its residuals are correlated between points. If that is in doubt, or they are
small or leave the objects far apart, a held-out trial of both worlds decides. It costs a rigid fit.
"""

import numpy as np
from scipy.special import log_softmax

from bayesview.backend.types import FloatArray
from bayesview.inference.factory import build_gallery
from bayesview.inference.gallery import Representation
from bayesview.inference.learning.rigidity import measure_deformation
from bayesview.inference.population import tuning
from bayesview.inference.population.gallery import PopulationGallery
from bayesview.inference.population.learning import assign_folds, learn_population
from bayesview.inference.population.recordings import Membership, split_lone_recordings, thin_groups
from bayesview.inference.scheduler import Query
from bayesview.validation import UnknownNoiseError
from bayesview.world.population import PopulationWorld


def select_population(views: FloatArray, membership: Membership) -> PopulationWorld | None:
    """Return the population of `views` (n, k, 2), or None if the rigid world serves them as well."""
    if views.shape[1] > tuning.MAX_POINTS:
        return None
    objects = membership.split_objects(views)
    z_score, relative_size, separation, dissimilarity = measure_deformation(objects)
    is_confusing = relative_size > tuning.CLEAR_DEFORMATION and separation < tuning.CLEAR_SEPARATION
    is_species = (
        dissimilarity < tuning.SPECIES_MAX_DISSIMILARITY
        and np.median(list(map(len, objects))) >= tuning.SPECIES_MIN_VIEWS
    )
    is_clear = is_confusing and z_score > (tuning.SPECIES_Z_SCORE if is_species else tuning.CLEAR_Z_SCORE)
    if not is_clear and z_score < tuning.MIN_DEFORMATION_Z_SCORE:
        return None
    counts = (~np.isnan(views[..., 0])).sum(1)
    rows = counts >= tuning.MIN_VISIBLE_SHARE * np.median(counts)
    views, membership = views[rows], membership.take(rows)
    world = learn_population(views, membership)
    return world if is_clear or _wins_trial(world, views, membership) else None


def _wins_trial(world: PopulationWorld, views: FloatArray, membership: Membership) -> bool:
    """Return whether `world` names a few held-out recordings clearly better than the rigid world does."""
    counts = np.bincount(membership.owners)
    is_used = np.isin(membership.owners, np.argsort(-counts, kind="stable")[: tuning.TRIAL_OBJECTS])
    views, membership = views[is_used], split_lone_recordings(membership.take(is_used))
    is_held_out, count = assign_folds(membership)[0], membership.owners.max() + 1
    rows = np.flatnonzero(is_held_out)
    rows = rows[thin_groups(membership.owners[rows], -(-tuning.TRIAL_VIEWS // count))]
    stored, members, log_prior = (
        views[~is_held_out],
        membership.take(~is_held_out),
        np.full(count, -np.log(count)),
    )
    try:
        rigid = build_gallery(
            None, members.split_objects(stored), Representation.POSTERIOR, tuning.TRIAL_TOL, 0
        )
    except UnknownNoiseError:
        return True
    population = PopulationGallery.from_views(world, stored, members, count)[0]
    rigid_loss, population_loss = (
        np.minimum(
            -log_softmax(log_odds, 1)[np.arange(len(rows)), membership.owners[rows]], tuning.TRIAL_MAX_LOSS
        ).sum()
        for log_odds in (
            rigid.estimate_likelihoods(views[rows], Query(log_prior, np.full(len(rows), -np.inf))).value,
            population.compute_log_odds(views[rows], np.arange(len(rows)), log_prior)[0],
        )
    )
    return bool(rigid_loss > population_loss + tuning.TRIAL_MAX_LOSS)
