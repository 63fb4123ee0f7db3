"""Keypoint tracking, and its video input."""

import cv2
import numpy as np
import pytest
from synthetic_images import composite_image, render_can, render_texture

import bayesview as bv
from bayesview.appearance import read_frames, track


def test_moving_trains_follow_translation_and_exclude_background():
    clutter = render_texture(99, 160, 200, 120)
    frames = [composite_image(clutter, render_can(0), (70 + 5 * index, 80)) for index in range(6)]
    tracks = track(frames).moving(15)
    assert len(tracks) > 40
    assert (np.median(tracks.first), np.median(tracks.last)) == (0, 5)
    steps = np.diff(tracks.views("can", points=20).coords, axis=0)
    assert np.nanmedian(np.abs(steps - (5, 0))) < 0.2


def test_bayes_observer_classifies_tracked_views():
    views = track([render_can(0, angle) for angle in range(0, 30, 3)]).views("can", points=7)
    assert np.isfinite(views.coords).all()
    permuted = views.coords[:, np.roll(np.arange(7), 1)]
    stored, labels = np.concatenate([views.coords[::8], permuted[::8]]), ["can"] * 2 + ["other"] * 2
    observer = bv.BayesObserver(bv.World(noise=2.0, scale=30.0), tol=1).fit(stored, labels)
    assert observer.predict(views[[3, 5]]).tolist() == ["can"] * 2


def test_frames_are_read_from_video_file_and_directory(tmp_path):
    frames, path = [render_can(0, angle) for angle in range(0, 60, 5)], tmp_path / "video.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (128, 128))
    for index, frame in enumerate(frames):
        writer.write(frame[..., ::-1].copy())
        cv2.imwrite(str(tmp_path / f"{index}.png"), frame[..., ::-1])
    writer.release()
    for source in (path, tmp_path):
        actual = np.array(list(read_frames(source, 1, None, 5)))
        assert np.abs(actual - np.divide(frames[1::5], 255)).mean() < 0.03
    assert track(path).num_frames == 12
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(UserWarning, match="of its 12 frames"):
        list(read_frames(path))
    path.write_bytes(b"no video")
    with pytest.raises(ValueError, match=r"video\.avi is damaged"):
        track(path)


def test_video_shorter_than_min_length_raises():
    with pytest.raises(ValueError, match="1 frames, fewer than min_length=2"):
        track([render_can(0)])
