"""MoCo v2's strong augmentation, vectorized over a batch of N x 3 x H x W images in [0, 1].

Parameters are sampled per image on the images' device, so the CPU never synchronizes with a GPU.
A transform that an image skips is applied with identity parameters.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

CROP_AREA_RANGE = (0.2, 1.0)
CROP_ASPECT_RANGE = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
JITTER_PROBABILITY = 0.8
GRAYSCALE_PROBABILITY = 0.2
BLUR_PROBABILITY = 0.5
JITTER_STRENGTH = 0.4
MAX_HUE_SHIFT = 0.1
BLUR_SIGMA_RANGE = (0.1, 2.0)  # In pixels at BLUR_IMAGE_SIZE; scaled for other sizes.
BLUR_IMAGE_SIZE = 224
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def apply_strong_augmentation(images: Tensor, size: int, flip: bool) -> Tensor:
    """Crop square `images` to `size`, with random flip, color jitter, grayscale and blur."""
    count, device = len(images), images.device

    def sample_bernoulli(probability: float) -> Tensor:
        return torch.rand(count, device=device) < probability

    boxes = sample_crop_boxes(count, device)
    images = crop_and_resize(images, boxes, sample_bernoulli(0.5 if flip else 0.0), size)
    strengths = _sample_uniform((-1, 1), (count, 4), device) * sample_bernoulli(JITTER_PROBABILITY)[:, None]
    order = torch.rand(count, 4, device=device).argsort(1)
    factors = 1 + JITTER_STRENGTH * strengths[:, :HUE]
    images = apply_color_jitter(images, factors, MAX_HUE_SHIFT * strengths[:, HUE], order)
    images = torch.where(_to_4d(sample_bernoulli(GRAYSCALE_PROBABILITY)), _to_grayscale(images), images)
    sigmas = _sample_uniform(BLUR_SIGMA_RANGE, (count,), device) * sample_bernoulli(BLUR_PROBABILITY)
    radius = math.ceil(3 * BLUR_SIGMA_RANGE[1] * size / BLUR_IMAGE_SIZE)
    return apply_gaussian_blur(images, sigmas * size / BLUR_IMAGE_SIZE, radius)


def sample_crop_boxes(count: int, device: torch.device) -> Tensor:
    """Return N x (left, top, width, height) in [0, 1]: the first attempt that fits, or the full image."""
    shape = (count, CROP_ATTEMPTS)
    area = _sample_uniform(CROP_AREA_RANGE, shape, device)
    log_aspect_range = (math.log(CROP_ASPECT_RANGE[0]), math.log(CROP_ASPECT_RANGE[1]))
    aspect = _sample_uniform(log_aspect_range, shape, device).exp()
    attempts = functional.pad(torch.stack([area * aspect, area / aspect], 2).sqrt(), (0, 0, 0, 1), value=1)
    first_valid = (attempts <= 1).all(2).int().argmax(1)
    sizes = attempts[torch.arange(count, device=device), first_valid]
    return torch.cat([torch.rand_like(sizes) * (1 - sizes), sizes], 1)


def crop_and_resize(images: Tensor, boxes: Tensor, flip_mask: Tensor, size: int) -> Tensor:
    """Resample each image's box to `size` x `size`, flipped horizontally where `flip_mask` is true."""
    left, top, width, height = boxes[:, :, None].unbind(1)
    steps = (torch.arange(size, device=images.device) + 0.5) / size
    x = left + width * torch.where(flip_mask[:, None], 1 - steps, steps)
    y = top + height * steps
    grid = torch.stack(torch.broadcast_tensors(2 * x[:, None, :] - 1, 2 * y[:, :, None] - 1), 3)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def apply_color_jitter(images: Tensor, factors: Tensor, hue_shifts: Tensor, order: Tensor) -> Tensor:
    """Scale brightness, contrast and saturation by N x 3 `factors` and shift the hue, in N x 4 `order`.

    The hue shift is expensive, so it runs once for the batch. The other three run before and after it,
    and each image has a factor of 1 in one of the two passes.
    """
    hue_step = (order == HUE).int().argmax(1)
    factors = functional.pad(factors, (0, 1), value=1).gather(1, order)
    for step in range(3):
        images = _scale_colors(images, order[:, step], factors[:, step].where(step < hue_step, 1))
    images = _shift_hue(images, hue_shifts)
    for step in range(1, 4):
        images = _scale_colors(images, order[:, step], factors[:, step].where(step > hue_step, 1))
    return images


def apply_gaussian_blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Blur each image by its entry of `sigmas`, in pixels. A sigma of 0 is the identity."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas.clamp_min(1e-3)[:, None]) ** 2).softmax(1)
    kernels = kernels[:, None].expand(-1, 3, -1).flatten(0, 1)
    # Fold the batch into the channels, so that a depthwise convolution applies per-image kernels.
    planes = functional.pad(images.flatten(0, 1)[None], [radius] * 4, mode="replicate")
    planes = functional.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return functional.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape(images.shape)


def _scale_colors(images: Tensor, operations: Tensor, factors: Tensor) -> Tensor:
    """Scale the distance from black (brightness), the mean gray (contrast) or pixel gray (saturation)."""
    gray = _to_grayscale(images)
    mean = gray.mean((2, 3), keepdim=True)
    origin = torch.where(_to_4d(operations == SATURATION), gray, mean * _to_4d(operations == CONTRAST))
    return torch.lerp(origin, images, _to_4d(factors)).clamp_(0, 1)


def _shift_hue(images: Tensor, hue_shifts: Tensor) -> Tensor:
    """Rotate the HSV hue, on a scale of 6 with red, green and blue at 0, 2 and 4."""
    red, green, blue = images.split(1, 1)
    maximum = images.amax(1, keepdim=True)
    chroma = (maximum - images.amin(1, keepdim=True)).clamp_min_(1e-8)
    non_red_hue = torch.where(green == maximum, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == maximum, green - blue, non_red_hue) / chroma + 6 * _to_4d(hue_shifts)
    primaries = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    distances = (hue + 3 - primaries).remainder_(6).sub_(3).abs_()
    # A channel is maximal within a distance of 1 from its primary, and minimal from a distance of 2.
    return maximum - distances.sub_(1).clamp_(0, 1).mul_(chroma)


def _to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _sample_uniform(bounds: tuple[float, float], shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(*bounds)


def _to_4d(values: Tensor) -> Tensor:
    """Reshape per-image `values` to broadcast over pixels."""
    return values[:, None, None, None]
