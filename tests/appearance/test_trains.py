"""Recognition in video by trains of keypoints."""

import numpy as np
import pytest
from synthetic_images import composite_image, render_can, render_texture

import bayesview as bv
from bayesview.appearance import TrainRecognizer, track


def render_video(seed, angles):
    return [render_can(seed, angle) for angle in angles]


@pytest.fixture(scope="module")
def recognizer():
    return TrainRecognizer().fit(
        [render_video(seed, range(0, 100, 10)) for seed in range(3)], ["a", "b", "c"]
    )


def test_detect_reports_intervals_of_presence(recognizer):
    clutter = render_texture(99, 160, 200, 120)
    frames = [
        *(composite_image(clutter, image, (90, 80), 20, 1.2) for image in render_video(1, range(15, 65, 10))),
        *[clutter] * 2,
        *(composite_image(clutter, image, (110, 80)) for image in render_video(2, range(35, 55, 5))),
    ]
    detections = recognizer.detect([frame // 2 for frame in frames])
    assert detections[["object", "first", "last"]].to_numpy().tolist() == [["b", 0, 4], ["c", 7, 10]]
    assert recognizer.detect(render_video(7, (0, 10, 20))).empty
    assert recognizer.detect(np.zeros((3, 40, 40))).empty


def test_save_and_load_preserve_scores(recognizer, tmp_path):
    recognizer.save(tmp_path / "cans.bayesview")
    tracks = track(render_video(1, (15, 25, 35)))
    expected = recognizer.scores(tracks)
    assert expected["b"].min() > recognizer.threshold
    assert bv.load(tmp_path / "cans.bayesview").scores(tracks).equals(expected)


def test_only_second_stage_rejects_permuted_tiles(recognizer):
    tiles = render_can(0, 40)[16:112, 16:112].reshape(3, 32, 3, 32, 3)[::-1, :, ::-1].reshape(96, 96, 3)
    intact, permuted = (
        track([render_can(0, 40)] * 2),
        track([np.pad(tiles, ((16, 16), (16, 16), (0, 0)))] * 2),
    )
    first_stage = TrainRecognizer(stages=1).fit(recognizer.tracks_, recognizer.classes_)
    first_stage_ratio, second_stage_ratio = (
        model.scores(permuted)["a"].max() / model.scores(intact)["a"].max()
        for model in (first_stage, recognizer)
    )
    assert second_stage_ratio < first_stage_ratio / 2


def test_video_without_keypoints_raises():
    with pytest.raises(ValueError, match="video of 'wall' has too few keypoints"):
        TrainRecognizer().fit([np.ones((3, 40, 40))], ["wall"])


@pytest.mark.slow
@pytest.mark.usefixtures("data")
def test_precision_and_recall_on_twenty_objects_in_clutter():
    from trains import evaluate_stages, generate_trials

    first_stage, both_stages = evaluate_stages(*generate_trials(30, seed=1), 20)
    assert min(both_stages) >= 0.85
    assert sum(both_stages) > sum(first_stage)


@pytest.mark.slow
@pytest.mark.usefixtures("data")
def test_cube_is_detected_without_false_positives():
    from trains import evaluate_cube_video

    true_positive_rate, *false_positive_rates = evaluate_cube_video().values()
    assert true_positive_rate > 0.5
    assert false_positive_rates == [0, 0]
