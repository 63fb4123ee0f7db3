"""Synthetic test images: textured cans on a turntable, clutter, and Gaussian blobs."""

import cv2
import numpy as np
from PIL import Image


def render_texture(seed, height=96, width=300, shape_count=110):
    """Return an RGB image of `shape_count` random disks and triangles."""
    rng = np.random.default_rng(seed)
    image = np.full((height, width, 3), rng.integers(90, 220, 3), np.uint8)
    for index in range(shape_count):
        center, color = rng.integers((width, height)), rng.integers(30, 255, 3).tolist()
        if index % 2:
            cv2.circle(image, center.tolist(), int(rng.integers(3, 10)), color, -1, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(image, np.int32(center + rng.integers(-14, 15, (3, 2))), color, cv2.LINE_AA)
    return image


def render_can(seed, angle=0):
    """Return a 128 x 128 image of a 96-pixel textured cylinder on black, rotated by `angle` degrees."""
    azimuths = np.arcsin(np.linspace(-0.99, 0.99, 96)) + np.radians(angle)
    x, y = np.meshgrid(np.float32(azimuths * 300 / (2 * np.pi) % 300), np.arange(96, dtype=np.float32))
    surface = cv2.remap(render_texture(seed), x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return np.pad(surface, ((16, 16), (16, 16), (0, 0)))


def render_turntable(object_count, angles):
    """Return images of `object_count` cans at each of `angles`, and their labels."""
    images = [render_can(seed, angle) for seed in range(object_count) for angle in angles]
    return images, np.arange(object_count).repeat(len(angles))


def composite_image(scene, image, center, angle=0, scale=1):
    """Return `scene` with the nonzero pixels of a 128 x 128 `image` overlaid at `center`."""
    transform = cv2.getRotationMatrix2D((64, 64), angle, scale)
    transform[:, 2] += np.subtract(center, 64)
    layer, alpha = (cv2.warpAffine(x, transform, scene.shape[1::-1]) for x in (image, 1.0 * image.any(-1)))
    return np.uint8(scene * (1 - alpha[..., None]) + layer)


def render_gaussians(parameters, shape=(128, 128)):
    """Return a sum of Gaussians. Each row of `parameters` is x, y, major sd, minor sd, angle, amplitude."""
    rows, columns = np.indices(shape)
    image = np.zeros(shape)
    for x, y, major_sd, minor_sd, angle, amplitude in parameters:
        offsets = ((columns - x) + 1j * (rows - y)) * np.exp(-1j * angle)
        image += amplitude * np.exp(-((offsets.real / major_sd) ** 2 + (offsets.imag / minor_sd) ** 2) / 2)
    return image


def render_blob_objects():
    """Return three perturbed views of each of four objects made of nine Gaussians, and their labels."""
    rng = np.random.default_rng(3)
    objects = rng.uniform([30, 30, 3, 2, 0, 0.3], [98, 98, 12, 4, 3, 0.7], (4, 9, 6))
    views = [
        render_gaussians(parameters + rng.normal(size=parameters.shape) * [1, 1, 0, 0, 0.1, 0])
        for parameters in objects.repeat(3, 0)
    ]
    return np.clip(views, 0, 1), np.arange(12) // 3


def write_image(path, pixels, **options):
    """Save `pixels` to `path` with Pillow's `options`, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_can_directories(root):
    """Write 3 stored views and 1 target of each of 3 cans under `root`. Return the two directories."""
    for seed in range(3):
        for angle in (0, 20, 40):
            write_image(root / "stored" / f"can{seed}" / f"{seed}_{angle}.png", render_can(seed, angle))
        write_image(root / "targets" / f"t{seed}.png", render_can(seed, 22))
    return root / "stored", root / "targets"
