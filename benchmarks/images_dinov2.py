"""Embed COIL-20 and ETH-80 with `facebook/dinov2-small`, for `images.py --embeddings FILE.npz`.

    python benchmarks/images_dinov2.py FILE.npz

It requires torch and transformers, which are not dependencies of bayesview.
"""

import sys
import time

import numpy as np
import torch
from images_data import load_coil, load_eth80
from transformers import AutoModel

from bayesview.io.images import resize_image

IMAGENET_MEAN, IMAGENET_SD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IMAGE_SIZE, BATCH_SIZE = 126, 16


def embed_images(model, images):
    """Return the class token of `model` for each of `images`, resized to `IMAGE_SIZE`."""
    embeddings = []
    for start in range(0, len(images), BATCH_SIZE):
        batch = [
            (np.atleast_3d(resize_image(image, IMAGE_SIZE, IMAGE_SIZE)) - IMAGENET_MEAN) / IMAGENET_SD
            for image in images[start : start + BATCH_SIZE]
        ]
        with torch.inference_mode():
            output = model(torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2))
        embeddings.append(output.pooler_output.numpy())
    return np.concatenate(embeddings)


if __name__ == "__main__":
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    datasets, start_time = {"coil": load_coil().images, "eth": load_eth80().images}, time.process_time()
    embeddings = {name: embed_images(model, images) for name, images in datasets.items()}
    seconds = (time.process_time() - start_time) / sum(map(len, datasets.values()))
    np.savez(sys.argv[1], **embeddings, seconds=seconds)
    print(f"{1000 * seconds:.1f} CPU ms per image")
