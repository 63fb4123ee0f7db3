"""Random corruption of response, image, data set and study files. Landmarks are in test_landmarks.py."""

import io
import zipfile

import pytest
from PIL import Image
from synthetic_images import render_can

import bayesview as bv

STUDY_SPEC = b'observers = ["map"]\ntrials = 20\n[sweep]\nnoise = [0.1, 2]\n[views]\nstored = 3\n'


def encode_responses():
    experiment = bv.Experiment.identification(observers=["grbf", "linear-combination"], objects=2, trials=4)
    table = experiment.table.assign(**{"participant": "p1", "key_resp.keys": "left", "key_resp.rt": 0.5})
    return table.to_csv(index=False).encode()


def encode_image(image_format):
    Image.fromarray(render_can(0)[::4, ::4]).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def encode_coil_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("obj1__0.png", "obj2__1.png"):
            archive.writestr(name, encode_image("PNG"))
    return buffer.getvalue()


READERS_AND_ENCODERS = {
    "responses": (bv.read_responses, encode_responses),
    "png": (bv.read_images, lambda: encode_image("PNG")),
    "jpeg": (bv.read_images, lambda: encode_image("JPEG")),
    "coil": (bv.read_coil, encode_coil_zip),
    "study": (bv.Study.read, lambda: STUDY_SPEC),
}


@pytest.mark.parametrize("file_type", READERS_AND_ENCODERS)
def test_corrupt_file_is_read_or_raises_value_error_with_path(tmp_path, rng, file_type):
    read_file, encode_content = READERS_AND_ENCODERS[file_type]
    original, path, messages = encode_content(), tmp_path / "corrupt", []
    for iteration in range(150):
        # Replace one byte, nine bytes or the remainder by zero or one random bytes.
        content, offset = bytearray(original), rng.integers(len(original))
        content[offset : offset + (1, 9, len(original))[iteration % 3]] = rng.bytes(iteration % 2)
        path.write_bytes(content)
        try:
            read_file(path)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 20
    assert [message for message in messages if str(path) not in message] == []
