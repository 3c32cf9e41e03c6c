"""The built-in domains: rotations and pixel permutations."""

import numpy as np
import torch

from cilbench.data.stream import Domain


def transform_images(images: np.ndarray, domain: Domain) -> np.ndarray:
    """Return uint8 `images`, (N, height, width, channels), as they look in `domain`.

    A rotation is bilinear, keeps the image size, and fills the corners with black. A permutation moves the
    channels of a pixel together.
    """
    if domain.rotation and len(images):
        from torchvision.transforms.v2.functional import InterpolationMode, rotate

        pixels = torch.tensor(images).permute(0, 3, 1, 2)
        images = rotate(pixels, domain.rotation, InterpolationMode.BILINEAR).permute(0, 2, 3, 1).numpy()
    if domain.permutation_seed is not None:
        count, height, width, channels = images.shape
        order = np.random.RandomState(domain.permutation_seed).permutation(height * width)
        images = images.reshape(count, height * width, channels)[:, order].reshape(images.shape)
    return images
