"""Conversion of image arrays, and the readers of image directories and data sets."""

import shutil

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from synthetic_images import render_can, write_can_directories, write_image

import bayesview as bv
from bayesview.io.images import contains_images, convert_images


def test_dtypes_and_channel_layouts_convert_to_same_image():
    gray = render_can(0)[..., 0]
    rgba = np.dstack([gray, gray, gray, np.full_like(gray, 255)])
    inputs = [gray, gray / 255, 1.0 * gray, gray.astype(int), gray * np.uint16(257), rgba, rgba[..., 2:]]
    for image in convert_images(inputs):
        assert image.dtype == np.float32
        np.testing.assert_allclose(image, gray / 255, atol=1e-6)
    np.testing.assert_allclose(
        convert_images([np.uint8([[[255, 0, 255, 51]]])])[0], [[[0.2, 0, 0.2]]], atol=1e-6
    )


def test_white_level_is_inferred_from_whole_stack():
    stack = np.array([1.5 * np.eye(8), 200 * np.eye(8)])
    np.testing.assert_allclose(convert_images(stack), stack / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.ones((9, 9, 3)), r"pass \[image\]"),
        ([np.ones((3, 9, 9))], "channels last"),
        ([np.ones((9, 9)), np.full((9, 9), np.nan)], r"images\[1\] has a pixel that is NaN"),
        ([], "empty"),
        ("directory", "read_images"),
    ],
)
def test_invalid_arrays_raise(images, message):
    with pytest.raises(ValueError, match=message):
        convert_images(images)


def test_subdirectory_names_become_labels(tmp_path):
    stored, targets = write_can_directories(tmp_path)
    shutil.copy(stored / "can0" / "0_0.png", stored / "can1")
    (stored / "can2" / "cycle").symlink_to(stored)
    images = bv.read_images(stored, longest=64)
    assert images.labels.tolist() == ["can0"] * 3 + ["can1"] * 4 + ["can2"] * 3
    assert (images.ids[3], images.images[0].shape) == ("can1/0_0.png", (64, 64, 3))
    for path in list(targets.iterdir()):
        path.with_suffix(".pts").touch()
    assert contains_images(stored)
    assert not contains_images(targets)


def test_missing_embedding_error_names_image(tmp_path):
    write_image(tmp_path / "t0.png", render_can(0))
    np.savez(tmp_path / "embeddings.npz", other=np.ones(9))
    with pytest.raises(ValueError, match=r"embeddings\.npz.*t0\.png"):
        bv.read_images(tmp_path)


@pytest.mark.parametrize(("suffixes", "angles"), [((0, 1, 10), (0, 5, 50)), ((0, 5, 355), (0, 5, 355))])
def test_read_coil_accepts_directory_and_zip(tmp_path, suffixes, angles):
    for name in (f"obj{label}__{suffix}.png" for label in (10, 2) for suffix in suffixes):
        write_image(tmp_path / "coil" / "inner" / name, render_can(0)[::8, ::8])
    for path in (tmp_path / "coil", shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "coil")):
        images = bv.read_coil(path)
        assert images.labels.tolist() == ["obj2"] * 3 + ["obj10"] * 3
        assert images.angles.tolist() == [*angles] * 2
        with pytest.raises(ValueError, match="no image with a name such as apple1"):
            bv.read_eth80(path)


def test_read_eth80_pairs_images_with_masks(tmp_path):
    for name, mask in (("cow10-090-045", np.eye(4) > 0), ("cow2-022-000", np.eye(4) < 1)):
        write_image(tmp_path / name[:-8] / f"{name}.png", render_can(0))
        write_image(tmp_path / name[:-8] / "maps" / f"{name}-map.png", mask)
    images = bv.read_eth80(tmp_path)
    assert (images.labels.tolist(), images.categories.tolist()) == (["cow2", "cow10"], ["cow"] * 2)
    assert images.angles.tolist() == [[22, 0], [90, 45]]
    assert [mask.sum() for mask in images.masks] == [12, 4]


def test_read_coil_on_published_archive(data):
    images = bv.read_coil(data / "coil20" / "coil-20-proc.zip")
    assert images.angles.tolist() == list(range(0, 360, 5)) * 20
    assert np.shape(images.images) == (1440, 128, 128)


@pytest.mark.parametrize(("intensity", "expected_ground"), [(0, 1), (30, 1), (128, 0), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_silhouette_on_transparent_ground_shows(tmp_path, intensity, expected_ground, mode):
    pixels = np.full((16, 16, 4), [intensity] * 3 + [0], np.uint8)
    pixels[4:12, 6:10, 3] = 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "key.png")
    (image,) = bv.read_images(tmp_path / "key.png").images
    assert (image[0, 0], image[8, 8]) == pytest.approx((expected_ground, intensity / 255))


@pytest.mark.parametrize("name", ["key.tif", "key.gif", "key.png", "key.webp"])
def test_every_page_is_an_image(tmp_path, name):
    expected = np.array([np.roll(np.eye(8), shift, 0) for shift in range(3)])
    first, *others = map(Image.fromarray, np.uint8(255 * expected))
    (tmp_path / "key").mkdir()
    first.save(tmp_path / "key" / name, save_all=True, append_images=others, lossless=True)
    images = bv.read_images(tmp_path)
    assert (images.ids.tolist(), images.labels.tolist()) == ([f"{name}#{n}" for n in (1, 2, 3)], ["key"] * 3)
    np.testing.assert_array_equal(images.images, expected)


def test_previews_are_not_pages(tmp_path):
    image, preview = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (4, 4))
    image.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[preview])
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scan.tif", new=True) as file:
        for page, subfile_type in ((preview, 1), (image, 0)):
            page.save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    assert np.shape(bv.read_images(tmp_path).images) == (2, 8, 8, 3)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("dark.png", {}, [0, 200 / 65535]),
        ("dark.pgm", {}, [0, 200 / 65535]),
        ("dark.tif", {}, [0, 200 / 65535]),
        ("maximum.tif", {"tiffinfo": {281: 1000}}, [0, 0.2]),
        ("white_is_zero.tif", {"tiffinfo": {262: 0}}, [1, 1 - 200 / 65535]),
        ("transparent.png", {"transparency": 0}, [1, 200 / 65535]),
    ],
)
def test_16_bit_values_follow_the_header(tmp_path, name, options, expected):
    Image.fromarray(np.uint16([[0, 200]])).save(tmp_path / name, **options)
    np.testing.assert_allclose(bv.read_images(tmp_path / name).images, [[expected]], atol=1e-6)


def test_pgm_values_follow_their_maximum(tmp_path):
    (tmp_path / "camera.pgm").write_bytes(b"P5 2 1 4095\n" + np.array([3, 20], ">u2").tobytes())
    np.testing.assert_allclose(bv.read_images(tmp_path).images, [[[3 / 4095, 20 / 4095]]], atol=1e-5)


@pytest.mark.parametrize("name", ["can1/side.dng", "can9/turn.mp4"])
def test_unreadable_view_or_object_is_not_dropped(tmp_path, name):
    stored, _ = write_can_directories(tmp_path)
    for source_name in ("can0/0_0.dng", "can0/turn.mp4"):  # The sources of images that are there.
        (stored / source_name).touch()
    assert len(bv.read_images(stored)) == 9
    (stored / name).parent.mkdir(exist_ok=True)
    (stored / name).touch()
    with pytest.raises(ValueError, match=name[5:]):
        bv.read_images(stored)
