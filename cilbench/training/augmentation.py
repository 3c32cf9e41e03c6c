"""From uint8 images to network inputs, a whole batch at a time on the images' device."""

import math
from collections.abc import Collection
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.data.images import get_pixel_statistics

BRIGHTNESS_JITTER = 63 / 255
COLOR_JITTER = 0.3
SHIFT_FRACTION = 1 / 8  # 4 pixels of 32.
CUTOUT_FRACTION = 3 / 8
MIN_CROP_AREA, MAX_CROP_RATIO = 0.08, 4 / 3  # As in torchvision.
CROP_ATTEMPTS = 10
MAX_CIFAR_POLICY_SIDE = 64
MIXING_AUGMENTATIONS = frozenset({"mixup", "cutmix"})
HOST_AUGMENTATIONS = frozenset({"autoaugment"})
"""These draw their parameters in Python, which a CUDA graph would skip."""


def normalize(images: Tensor) -> Tensor:
    """Return float32 network inputs for (N, channels, height, width) pixels in [0, 255]."""
    count, channels, height, width = images.shape
    scale, shift = _get_row_statistics(channels, width, images.device)
    # Whole rows at once: a loop over three channels does not vectorize.
    rows = images.permute(0, 2, 3, 1).reshape(count, height, width * channels).float()
    return torch.addcmul(shift, rows, scale).view(count, height, width, channels).permute(0, 3, 1, 2)


def denormalize(inputs: Tensor) -> Tensor:
    """Return the uint8 pixels that `normalize` turned into `inputs`."""
    statistics = torch.tensor(get_pixel_statistics(inputs.shape[1]), device=inputs.device)
    mean, deviation = statistics[..., None, None]
    return ((inputs * deviation + mean) * 255).round().clamp(0, 255).byte()


@cache
def _get_row_statistics(channels: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    mean, deviation = torch.tensor(get_pixel_statistics(channels), device=device).repeat(1, width)
    return 1 / (255 * deviation), -mean / deviation


def augment(images: Tensor, names: Collection[str]) -> Tensor:
    """Apply the augmentations in `names` to uint8 `images`, with a new random draw for each image.

    Returns pixels in [0, 255] of the same shape, as uint8 or float32.
    """
    if "autoaugment" in names:
        images = _apply_autoaugment(images)
    pixels = _shift_and_flip(images.permute(0, 2, 3, 1), names)
    if "resized-crop" in names:
        pixels = _crop_and_resize(pixels)
    if "brightness" in names:
        pixels = (pixels * _draw_factors(pixels, BRIGHTNESS_JITTER)).clamp_(0, 255)
    if "colour" in names:
        pixels = _jitter_colors(pixels.float())
    if "cutout" in names:
        pixels.view(*pixels.shape[:2], -1).masked_fill_(_draw_cutout_mask(pixels), 128)
    if MIXING_AUGMENTATIONS.intersection(names):
        pixels = _mix_pairs(pixels.float(), names)
    return pixels.permute(0, 3, 1, 2)


def _apply_autoaugment(images: Tensor) -> Tensor:
    """Use torchvision's CIFAR policy on small images and its ImageNet policy on others, image by image."""
    from torchvision.transforms.v2 import AutoAugment, AutoAugmentPolicy

    is_small = max(images.shape[2:]) <= MAX_CIFAR_POLICY_SIDE
    transform = AutoAugment(AutoAugmentPolicy.CIFAR10 if is_small else AutoAugmentPolicy.IMAGENET, fill=128)
    return torch.stack([transform(image) for image in images.cpu()]).to(images.device)


def _shift_and_flip(pixels: Tensor, names: Collection[str]) -> Tensor:
    """Do both with one gather. These and the following `pixels` are (N, height, width, channels)."""
    (count, height, width, channels), device = pixels.shape, pixels.device
    shifts = "crop" in names or "mirrored-crop" in names
    rows, columns = (_draw_coordinates(pixels, side, shifts) for side in (height, width))
    if "flip" in names:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    source_rows, source_columns = _reflect_coordinates(rows, height), _reflect_coordinates(columns, width)
    batch_rows = source_rows + height * torch.arange(count, device=device)[:, None]
    row_offsets = (source_columns[..., None] * channels + torch.arange(channels, device=device)).flatten(1)
    shifted = pixels.reshape(count * height, -1).index_select(0, batch_rows.flatten()).view(count, height, -1)
    shifted = shifted.gather(2, row_offsets[:, None].expand(-1, height, -1))
    if "crop" in names:
        shifted *= (rows == source_rows)[:, :, None]
        shifted *= (columns == source_columns).repeat_interleave(channels, 1)[:, None]
    return shifted.view(pixels.shape)


def _draw_coordinates(pixels: Tensor, side: int, shifts: bool) -> Tensor:
    max_shift = round(side * SHIFT_FRACTION) if shifts else 0
    offsets = torch.randint(-max_shift, max_shift + 1, (len(pixels), 1), device=pixels.device)
    return torch.arange(side, device=pixels.device) + offsets


def _reflect_coordinates(coordinates: Tensor, side: int) -> Tensor:
    return side - 1 - (side - 1 - coordinates.abs()).abs()


def _crop_and_resize(pixels: Tensor) -> Tensor:
    """Stretch the first of several random boxes that fits inside the image over all of it."""
    count, device = len(pixels), pixels.device
    areas = torch.empty(count, CROP_ATTEMPTS, 1, device=device).uniform_(MIN_CROP_AREA, 1)
    ratios = torch.empty_like(areas).uniform_(-math.log(MAX_CROP_RATIO), math.log(MAX_CROP_RATIO)).exp()
    candidates = torch.cat([areas * ratios, areas / ratios], dim=2).sqrt()
    first_valid = (candidates <= 1).all(2).byte().argmax(1)
    sides = candidates[torch.arange(count, device=device), first_valid].clamp(max=1)
    centers = (1 - sides) * torch.empty_like(sides).uniform_(-1, 1)
    images = pixels.permute(0, 3, 1, 2).float()
    transforms = torch.cat([sides.diag_embed(), centers[..., None]], dim=2)
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    cropped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return cropped.permute(0, 2, 3, 1).contiguous()


def _draw_factors(pixels: Tensor, jitter: float) -> Tensor:
    return torch.empty(len(pixels), 1, 1, 1, device=pixels.device).uniform_(1 - jitter, 1 + jitter)


def _jitter_colors(pixels: Tensor) -> Tensor:
    """Change saturation, contrast and brightness, as one affine map of each image's colors."""
    count, channels = len(pixels), pixels.shape[3]
    saturation, contrast, brightness = (_draw_factors(pixels, COLOR_JITTER)[..., 0] for _ in range(3))
    mixing = saturation * torch.eye(channels, device=pixels.device) + (1 - saturation) / channels
    gray = pixels.view(count, -1).mean(1)[:, None, None]
    colors = pixels.view(count, -1, channels)
    mapped = torch.baddbmm(brightness * (1 - contrast) * gray, colors, brightness * contrast * mixing)
    return mapped.clamp_(0, 255).view(pixels.shape)


def _draw_cutout_mask(pixels: Tensor) -> Tensor:
    def draw_band(side: int) -> Tensor:
        centers = torch.randint(side, (len(pixels), 1), device=pixels.device)
        return (torch.arange(side, device=pixels.device) - centers).abs() < side * CUTOUT_FRACTION / 2

    rows = draw_band(pixels.shape[1])
    columns = draw_band(pixels.shape[2]).repeat_interleave(pixels.shape[3], 1)
    # As bytes, since the boolean kernel does not vectorize.
    return (rows.byte()[:, :, None] * columns.byte()[:, None]).view(torch.bool)


def _mix_pairs(pixels: Tensor, names: Collection[str]) -> Tensor:
    """Apply mixup (Zhang et al., 2018) or CutMix (Yun et al., 2019) with alpha 1, keeping hard labels.

    An image keeps its label, and takes a weight w in the mixture with a probability proportional to w.
    In expectation, any per-image loss then equals the papers' label-weighted loss. With both names, each
    image gets one of the two.
    """
    count, device = len(pixels), pixels.device
    partners = pixels[torch.rand(count, device=device).argsort()]
    weights = torch.rand(count, 1, 1, 1, device=device)
    if "cutmix" in names:
        masks = _draw_cutmix_masks(pixels, weights)
        uses_mask = torch.rand_like(weights) < (0.5 if "mixup" in names else 1)
        weights = torch.where(uses_mask, masks, weights)
    keeps_weights = torch.rand(count, 1, 1, 1, device=device) < weights.mean((1, 2, 3), keepdim=True)
    return partners.lerp(pixels, torch.where(keeps_weights, weights, 1 - weights))


def _draw_cutmix_masks(pixels: Tensor, areas: Tensor) -> Tensor:
    """Return (N, height, width, 1) masks that are 1 in a box of `areas`, clipped to the image."""
    count, height, width, _ = pixels.shape

    def draw_band(side: int) -> Tensor:
        positions = (torch.arange(side, device=pixels.device) + 0.5) / side
        return (positions - torch.rand(count, 1, device=pixels.device)).abs() < areas.view(
            count, 1
        ).sqrt() / 2

    return (draw_band(height)[:, :, None, None] & draw_band(width)[:, None, :, None]).float()
