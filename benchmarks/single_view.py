"""Calibration of the nearest-neighbor observer with one stored view of each object.

Prints accuracy and mean confidence, over 6 simulations of each setting. It takes a few seconds.
"""

import numpy as np
from scipy.spatial.transform import Rotation

import bayesview as bv
from bayesview.similarity import Affine, Centred, Procrustes

# Objects, points, noise, the rotation's standard deviation in radians (None: uniform), and the standard
# deviation of the shapes about a common one (None: independent shapes).
SETTINGS = [
    (2, 8, 0.3, None, None),
    (10, 8, 0.3, None, None),
    (50, 8, 0.3, None, None),
    (10, 20, 0.1, None, None),
    (3, 8, 0.3, 0.3, None),
    (50, 8, 0.3, 0.3, None),
    (10, 8, 0.3, 0.4, None),
    (10, 8, 0.3, 0.1, None),
    (10, 8, 0.8, 0.2, None),
    (10, 30, 1.2, 0.05, None),
    (10, 20, 0.05, 0.1, 0.1),
]


def evaluate_setting(setting, similarity, seed):
    """Return the accuracy and the mean confidence in one simulation of `setting`."""
    object_count, point_count, noise, rotation_std, shape_std = setting
    rng = np.random.default_rng(seed)
    shapes = rng.normal(size=(object_count, point_count, 3))
    shapes = shapes if shape_std is None else rng.normal(size=(point_count, 3)) + shape_std * shapes
    labels = np.arange(object_count + 200) % object_count
    if rotation_std is None:
        rotations = Rotation.random(len(labels), rng=rng)
    else:
        rotations = Rotation.from_rotvec(rng.normal(0, rotation_std, (len(labels), 3)))
    views = rng.normal(shapes[labels] @ rotations.as_matrix()[:, :2].mT, noise)
    observer = bv.SimilarityRecognizer(bv.NearestNeighborObserver(), similarity)
    probabilities = observer.fit(views[:object_count], labels[:object_count]).predict_proba(
        views[object_count:]
    )
    return (probabilities.argmax(1) == labels[object_count:]).mean(), probabilities.max(1).mean()


def main():
    """Print a row for each setting and similarity, and then the range of confidence minus accuracy."""
    excesses = []
    for setting in SETTINGS:
        for similarity in (Centred(), Procrustes(), Affine()):
            accuracy, confidence = np.mean(
                [evaluate_setting(setting, similarity, seed) for seed in range(6)], 0
            )
            excesses.append(confidence - accuracy)
            print(setting, similarity, f"accuracy {accuracy:.0%}, confidence {confidence:.0%}")
    print(f"Overconfidence: {min(excesses):+.0%} to {max(excesses):+.0%}, mean {np.mean(excesses):+.0%}")


if __name__ == "__main__":
    main()
