"""Precision and recall of trains of keypoints, on sequences composed from COIL-20, and on a real video.

    python benchmarks/trains.py [composed] [cube] [--sequences 40] [--objects 20,10,5] [--stored-views]

Each object is stored as its 36 views at 0, 10, ... degrees. A sequence has 12 frames of two objects that
rotate through the intermediate views. With `--stored-views`, for tuning, they rotate through the stored
views. Each pair of a stored object and a sequence is one decision, and objects that are not stored appear
too. The first stage alone is given its optimal threshold on the test data.
"""

import argparse
import io
import time
import zipfile

import cv2
import numpy as np
import skimage.data
from datasets import get_data_directory
from images_data import load_coil
from scipy.ndimage import binary_fill_holes
from sklearn.metrics import precision_recall_curve, precision_score, recall_score

from bayesview.appearance import TrainRecognizer, read_frames, track
from bayesview.data.names import argsort_naturally
from bayesview.io.images import convert_image, convert_to_gray, decode, resize_image

HEIGHT, WIDTH, FRAME_COUNT = 240, 400, 12
PHOTOGRAPHS = ("astronaut", "camera", "coffee", "chelsea", "rocket")


def compose_sequence(object_views, photographs, rng):
    """Return frames of `object_views` (objects, frames, 128, 128) over a panning one of `photographs`.

    Each object has a scale of 0.75 to 1.35 that drifts by up to 15%, an in-plane rotation of up to 20
    degrees, and a gain of 0.6 to 1.1 that drifts by up to 20%. A textured bar occludes a fifth of its width.
    """
    background, texture = (photographs[index] for index in rng.choice(len(photographs), 2, replace=False))
    corner, velocity = rng.integers(40, 72, 2), rng.integers(-3, 4, 2)
    frames = [
        background[top : top + HEIGHT, left : left + WIDTH].copy()
        for top, left in corner + velocity * np.arange(FRAME_COUNT)[:, None]
    ]
    for index, views in enumerate(object_views):
        scale, angle, gain, bar_offset = rng.uniform([0.75, -20, 0.6, -0.4], [1.35, 20, 1.1, 0.4])
        scale_drift, gain_drift, bar_drift, *position_drift = rng.uniform(-1, 1, 5) * [0.15, 0.2, 0.2, 15, 15]
        bar = texture[rng.integers(len(texture) - 128) :, rng.integers(len(texture) - 26) :][:128, :26]
        for frame, view, progress in zip(frames, views, np.linspace(0, 1, FRAME_COUNT), strict=True):
            image, mask = view * gain * (1 + gain_drift * progress), binary_fill_holes(view > 0.1)
            left = int(np.clip(51 + 80 * (bar_offset + bar_drift * progress), 0, 102))
            image[:, left : left + 26], mask[:, left : left + 26] = bar, True
            transform = cv2.getRotationMatrix2D((64, 64), angle, scale * (1 + scale_drift * progress))
            transform[:, 2] += np.array([100 + 200 * index, 120]) + np.array(position_drift) * progress - 64
            layer, alpha = (
                cv2.warpAffine(np.float32(x), transform, (WIDTH, HEIGHT)) for x in (image * mask, mask)
            )
            frame[:] = frame * (1 - alpha) + layer
    return [np.clip(frame + rng.normal(0, 0.01, frame.shape), 0, 1) for frame in frames]


def generate_trials(sequence_count, seed, view_offset=1):
    """Return the tracks of each object and of each sequence, and a presence mask (sequences, 20)."""
    views, rng = np.reshape(load_coil().images, (20, 72, 128, 128)), np.random.default_rng(seed)
    photographs = [
        resize_image(convert_to_gray(convert_image(getattr(skimage.data, name)())), 512, 512)
        for name in PHOTOGRAPHS
    ]
    permutations = [rng.permutation(20) for _ in range(-(-sequence_count // 10))]
    pairs, sequences = np.concatenate(permutations).reshape(-1, 2)[:sequence_count], []
    for pair in pairs:
        steps = rng.integers(36, size=(2, 1)) + rng.choice([-1, 1], (2, 1)) * np.arange(FRAME_COUNT)
        object_views = views[pair[:, None], (2 * steps + view_offset) % 72]
        sequences.append(track(compose_sequence(object_views, photographs, rng)))
    return [track(images[::2]) for images in views], sequences, (pairs[..., None] == np.arange(20)).any(1)


def evaluate_stages(stored, sequences, is_present, object_count):
    """Return (precision, recall) of the first stage and of both, storing `object_count` objects at a time."""
    scores = np.zeros((2, *is_present.shape))
    for objects in np.arange(20).reshape(-1, object_count):
        recognizer = TrainRecognizer().fit([stored[index] for index in objects], objects)
        for stages in (1, 2):
            recognizer.set_params(stages=stages)
            scores[stages - 1][:, objects] = [recognizer.scores(sequence).max() for sequence in sequences]
    precision, recall, _ = precision_recall_curve(is_present.ravel(), scores[0].ravel())
    best, is_detected = (
        np.argmax(precision * recall / (precision + recall + 1e-9)),
        scores[1] >= recognizer.threshold,
    )
    both_stages = (
        metric(is_present.ravel(), is_detected.ravel()) for metric in (precision_score, recall_score)
    )
    return (precision[best], recall[best]), tuple(both_stages)


def evaluate_cube_video():
    """Store the moving trains of frames 0 to 479, and return the detection rate in each of three videos."""
    path = get_data_directory() / "video" / "cube_video.mp4"
    recognizer = TrainRecognizer().fit([track(read_frames(path, 0, 480, 3)).moving()], ["cube"])
    videos = {
        "frames 500 on": read_frames(path, 500, None, 6),
        "the left of frames 500 to 859": (frame[:, :300] for frame in read_frames(path, 500, 860, 6)),
        "the CMU hotel": load_hotel_frames(),
    }
    return {
        name: (recognizer.scores(video)["cube"] >= recognizer.threshold).mean()
        for name, video in videos.items()
    }


def load_hotel_frames():
    """Load every fourth frame of the CMU hotel."""
    with zipfile.ZipFile(get_data_directory() / "cmu_hotel" / "hotel_images.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".png")]
        names = [names[index] for index in argsort_naturally(names)[::4]]
        return [decode(io.BytesIO(archive.read(name)), name) for name in names]


def main():
    """Run the selected benchmarks and print their results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", default=["composed", "cube"])
    parser.add_argument("--sequences", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--objects", default="20,10,5")
    parser.add_argument("--stored-views", action="store_true")
    options = parser.parse_args()
    if "composed" in options.benchmarks:
        start_time, frame_count = time.process_time(), options.sequences * FRAME_COUNT
        trials = generate_trials(options.sequences, options.seed, not options.stored_views)
        milliseconds = 1000 * (time.process_time() - start_time) / frame_count
        print(f"Composing and tracking: {milliseconds:.0f} CPU ms per frame")
        for object_count in map(int, options.objects.split(",")):
            start_time = time.process_time()
            first_stage, both_stages = (
                f"{precision:.1%} precision, {recall:.1%} recall"
                for precision, recall in evaluate_stages(*trials, object_count)
            )
            milliseconds = 1000 * (time.process_time() - start_time) / frame_count / (20 // object_count)
            print(
                f"{object_count} objects | first stage {first_stage} | both {both_stages} | "
                f"{milliseconds:.0f} CPU ms per frame",
                flush=True,
            )
    if "cube" in options.benchmarks:
        for name, rate in evaluate_cube_video().items():
            print(f"The cube is detected in {rate:.0%} of {name}")


if __name__ == "__main__":
    main()
