"""Generate the format-1 files in tests/reference/version_1, and their expected outputs.

Only commit 45f1a42 or an earlier one writes format 1, so run this with such a checkout first on the
path: `PYTHONPATH=CHECKOUT python tests/version_1_fixtures.py`. Existing files are not overwritten.
All the data are synthetic.
"""

import json
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from synthetic_images import render_can

import bayesview as bv
from bayesview import appearance, similarity, structure

FIXTURE_DIRECTORY = Path(__file__).parent / "reference" / "version_1"


class Manhattan(similarity.Similarity):
    """A user's similarity with a constructor parameter."""

    def __init__(self, factor=1.0):
        self.factor = factor

    def compare(self, targets, stored):
        return self.factor * cdist(
            *(views.reshape(len(views), -1) for views in (targets, stored)), "cityblock"
        )


class GraphFeatures(NamedTuple):
    """A user's record that holds records of `bayesview.structure`."""

    blobs: structure.Blobs
    tree: structure.Tree


class GraphSimilarity(appearance.ImageSimilarity):
    """A user's image similarity whose features are records."""

    def represent(self, views):
        graphs = [structure.find_blobs(image)[:4] for image in views.images]
        return [GraphFeatures(blobs, structure.Tree(np.arange(4) - 1, blobs.scales)) for blobs in graphs]

    def compare(self, targets, stored):
        return cdist(
            *([[*blobs.masses, *tree.distances()[0]] for blobs, tree in side] for side in (targets, stored))
        )


def user_program(noise, views=None):
    """A user's NumPyro program."""
    bv.models.unknown_shape(noise, 1.0, views)


USER_CODE = [Manhattan, GraphFeatures, GraphSimilarity, user_program]


def compute_outputs(estimator, targets):
    """Return the outputs of a fitted `estimator` on `targets`, and their standard errors."""
    if isinstance(estimator, appearance.TrainRecognizer):
        scores = estimator.scores(list(targets)).to_numpy()
        return scores, np.zeros_like(scores)
    return estimator.log_likelihood(targets, return_error=True)


def _draw_image(seed, angle):
    """Return a 64 x 64 color image of the object `seed`, rotated by `angle` degrees."""
    return render_can(seed, angle)[::2, ::2]


def _build_image_cases():
    images = np.array([_draw_image(seed, angle) for seed in range(2) for angle in (0, 12)])
    labels, targets = np.array(list("aabb")), np.array([_draw_image(seed, 5) for seed in range(2)])
    record = bv.Images(list(images), labels, np.array(list("wxyz")), angles=np.array([0.0, 12, 0, 12]))
    similarities = {
        "correlation": appearance.Correlation(),
        "eigenspace": appearance.Eigenspace(3),
        "robust-eigenspace": appearance.Eigenspace(2, robust=True),
        "seemore": appearance.Seemore(),
        "receptive-fields": appearance.ReceptiveFields(),
        "colours": appearance.Colours(),
        "gradients": appearance.Gradients(),
        "covariance": appearance.Covariance(),
        "fragments": appearance.Fragments(6, candidates=24),
        "hmax": appearance.HMAX(9),
        "jets": appearance.Jets(),
        "elastic-graph": appearance.ElasticGraph(),
        "bunch-graph": appearance.BunchGraph(2),
        "sift": appearance.Sift(),
        "many-to-many": structure.ManyToMany(nodes=6),
        "random-descriptions": structure.RandomDescriptions(nodes=5),
    }
    build_recognizer = partial(bv.SimilarityRecognizer, bv.KernelDensityObserver(bandwidth=0.5))
    for name, measure in similarities.items():
        stored = record if name == "eigenspace" else images
        yield f"image-{name}", build_recognizer(measure).fit(stored, labels), targets
    yield "image-pixels", build_recognizer(appearance.Pixels()).fit(images[::2, ..., 0], labels[::2]), targets
    yield "image-default", bv.image_recognizer().fit(record), targets
    vectors = np.random.default_rng(0).standard_normal((6, 5))
    embedded = appearance.Embedded()
    record = bv.Images(list(images), labels, record.ids, embeddings=vectors[:4])
    yield "image-embedded", build_recognizer(embedded).fit(record), targets
    yield "user-records", build_recognizer(GraphSimilarity()).fit(images, labels), targets
    videos = [[_draw_image(seed, angle) for angle in (0, 6, 12)] for seed in range(2)]
    target_video = np.array([_draw_image(1, angle) for angle in (3, 9)])
    yield "trains", appearance.TrainRecognizer(2.5).fit(videos, ["a", "b"]), target_video


def _build_landmark_cases():
    world = bv.World(0.3, 1.0)
    scene = world.simulate(6, num_targets=1, random_state=1)
    views, labels, targets = scene.views, scene.labels, scene.targets[:2]
    several = similarity.Several([similarity.Euclidean(), similarity.Weighted()])
    prior = bv.ShapePrior(scene.shapes.mean(0), 0.8, scene.shapes[:1] / 4)
    observers = {
        "kernel-ridge": bv.SimilarityRecognizer(bv.KernelRidgeObserver(weights=(1, 2)), several),
        "rendered": bv.SimilarityRecognizer(
            bv.NearestNeighborObserver(), appearance.Rendered(appearance.Eigenspace(2), blur=0.05)
        ),
        "landmark-descriptions": bv.SimilarityRecognizer(
            bv.KernelDensityObserver(bandwidth=0.5), structure.RandomDescriptions()
        ),
        "user-similarity": bv.SimilarityRecognizer(bv.NearestNeighborObserver(), Manhattan(2.0)),
        "linear-combination": bv.LinearCombinationObserver(priors=np.arange(1, 7)),
        "shape-prior": bv.BayesObserver(bv.World(0.3, 1.0, shape_prior=prior), tol=0.1),
    }
    for name, observer in observers.items():
        yield name, observer.fit(views, labels), targets

    small = world.simulate(2, num_points=4, num_views=2, num_targets=1, random_state=2)
    program = partial(bv.models.unknown_shape, 0.3, scale=1.0)
    yield "program", bv.BayesObserver(program, tol=0.15).fit(small.views, small.labels), small.targets[:1]
    yield "unfitted-world-model", bv.BayesObserver(world.model), None
    yield (
        "unfitted-perspective",
        bv.BayesObserver(partial(bv.models.perspective, 0.1, 1.0, distance=6.0)),
        None,
    )
    yield "unfitted-user-program", bv.BayesObserver(partial(user_program, 0.1)), None

    world = bv.World(0.05, 1.0)
    scene = world.simulate(16, num_points=6, num_views=4, num_targets=1)
    distances = bv.distances(scene.views, scene.views)
    build_strong = partial(bv.Strong2DObserver, bv.LinearCombinationObserver())
    target_distances = bv.distances(scene.targets[:2], scene.views)
    yield "strong-unanchored", build_strong().fit(distances, scene.labels), target_distances
    yield (
        "strong-undetermined",
        build_strong().partial_fit(distances[:8, :8], scene.labels[:8], range(3)),
        None,
    )


def main():
    """Write the missing fixtures, then `expected.npz` from all the fixtures as they load."""
    landmark_targets = np.array(json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())["targets"])
    targets_by_name = {path.stem: landmark_targets for path in FIXTURE_DIRECTORY.glob("*.bayesview")}
    for build_cases in (_build_image_cases, _build_landmark_cases):
        for name, estimator, targets in build_cases():
            if not (path := FIXTURE_DIRECTORY / f"{name}.bayesview").exists():
                estimator.save(path)
            with zipfile.ZipFile(path) as archive:
                assert json.loads(archive.read("bayesview.json"))["version"] == 1
            targets_by_name[name] = targets
            print("saved", name, flush=True)
    expected = {}
    for name, targets in sorted(targets_by_name.items()):
        estimator = bv.load(FIXTURE_DIRECTORY / f"{name}.bayesview", own=USER_CODE)
        if targets is not None:
            values, errors = compute_outputs(estimator, wrap_targets(name, targets))
            expected |= {f"{name}.targets": targets, f"{name}.values": values, f"{name}.errors": errors}
            print(name, values.ravel()[:4], errors.max(), flush=True)
    np.savez_compressed(FIXTURE_DIRECTORY / "expected.npz", **expected)


def wrap_targets(name, targets):
    """Return `targets` as the fixture `name` takes them: one needs a record with embeddings."""
    if name != "image-embedded":
        return targets
    embeddings = np.arange(10.0).reshape(2, 5) % 3 - 1
    return bv.Images(list(targets), None, np.arange(2), embeddings=embeddings)


if __name__ == "__main__":
    main()
