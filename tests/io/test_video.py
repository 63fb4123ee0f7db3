import re
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from bayesview.appearance import read_frames


def write_video(path, frames, codec):
    """Write the grayscale `frames` to `path`, and return the file's content."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 25, frames[0].shape[::-1])
    for frame in frames:
        writer.write(np.dstack([frame] * 3))
    writer.release()
    return bytearray(path.read_bytes())


@pytest.mark.parametrize("damaged", [[92], [0], [40, 41, 42], [99]], ids=str)
def test_undecodable_frames_shift_no_index(tmp_path, damaged):
    path, levels = tmp_path / "clip.avi", 2 * np.arange(100) + 20
    content = write_video(path, [np.full((48, 64), level, np.uint8) for level in levels], "MJPG")
    offsets = [match.start() for match in re.finditer(b"\xff\xd8\xff", content)]
    for offset in (offsets[index] for index in damaged):
        chunk_size = int.from_bytes(content[offset - 4 : offset], "little")
        content[offset : offset + chunk_size] = bytes(chunk_size)
    path.write_bytes(content)
    with pytest.warns(UserWarning, match=rf"(index|after) {damaged[0]}\b"):
        actual = [255 * frame.mean() for frame in read_frames(path)]
    is_intact = ~np.isin(range(100), damaged)
    np.testing.assert_allclose(np.array(actual)[is_intact[: len(actual)]], levels[is_intact], atol=1.5)


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_frames_are_rotated_by_the_display_matrix(tmp_path, quarter_turns):
    path, frame = tmp_path / "clip.mp4", np.zeros((48, 64), np.uint8)
    frame[:16, :16] = 255
    content = write_video(path, [frame] * 3, "mp4v")
    cosine, sine = (round(65536 * function(quarter_turns * np.pi / 2)) for function in (np.cos, np.sin))
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, cosine, sine, 0, -sine, cosine)
    path.write_bytes(content)
    actual = np.atleast_3d(next(read_frames(path)))[..., 0]
    np.testing.assert_array_equal(actual > 0.5, np.rot90(frame, -quarter_turns) > 0)  # Clockwise.


def test_pages_of_a_stack_are_frames(tmp_path):
    first, *others = (Image.new("L", (8, 6), 51 * index) for index in range(5))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    for path in (tmp_path / "stack.tif", tmp_path):
        assert [frame.max() for frame in read_frames(path, 1, step=2)] == pytest.approx([0.2, 0.6])
