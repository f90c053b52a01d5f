"""Tests that compare the batched strong augmentation with torchvision's per-image transforms."""

from itertools import permutations

import pytest
import torch
from torchvision.transforms import RandomResizedCrop, functional

from cowa_plugin.data import augment
from cowa_plugin.seeding import use_seed

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def fixed_seed():
    with use_seed(0):
        yield


def test_color_jitter_matches_torchvision_in_every_order():
    orders = torch.tensor(list(permutations(range(4))))
    images = torch.rand(24, 3, 8, 8)
    factors = 0.6 + 0.8 * torch.rand(24, 3)
    hue_shifts = torch.rand(24) / 5 - 0.1
    images[:, :, 0] = 0.5  # Gray pixels have an undefined hue.
    adjustments = [
        getattr(functional, f"adjust_{name}") for name in ("brightness", "contrast", "saturation", "hue")
    ]
    for index, actual in enumerate(augment.apply_color_jitter(images, factors, hue_shifts, orders)):
        image = images[index]
        amounts = [*factors[index].tolist(), hue_shifts[index].item()]
        for adjustment_index in orders[index]:
            image = adjustments[adjustment_index](image, amounts[adjustment_index])
        assert torch.allclose(actual, image, atol=1e-3)


def test_gaussian_blur_uses_separate_sigma_per_image():
    images = torch.rand(2, 3, 20, 20)
    unblurred, blurred_image = augment.apply_gaussian_blur(images, torch.tensor([0, 1.5]), radius=5)
    assert torch.allclose(unblurred, images[0])
    interior = (..., slice(5, -5), slice(5, -5))  # Edge padding: torchvision reflects, Pillow replicates.
    assert torch.allclose(
        blurred_image[interior], functional.gaussian_blur(images[1], 11, 1.5)[interior], atol=1e-5
    )


def test_resized_crop_uses_separate_box_and_flip_per_image():
    images = torch.rand(2, 3, 16, 16)
    boxes = torch.tensor([[4, 2, 8, 12], [0, 8, 6, 8]]) / 16
    crops = augment.crop_and_resize(images, boxes, torch.tensor([False, True]), 12)
    expected = [
        functional.resized_crop(images[0], 2, 4, 12, 8, [12, 12]),
        functional.resized_crop(images[1], 8, 0, 8, 6, [12, 12]).flip(2),
    ]
    assert torch.allclose(crops[..., 1:-1, 1:-1], torch.stack(expected)[..., 1:-1, 1:-1], atol=1e-5)


def test_crop_box_distribution_matches_torchvision():
    boxes = augment.sample_crop_boxes(3000, CPU)
    image = torch.empty(1, 500, 500)
    torchvision_parameters = [
        RandomResizedCrop.get_params(image, augment.CROP_AREA_RANGE, augment.CROP_ASPECT_RANGE)
        for _ in range(3000)
    ]
    expected_boxes = torch.tensor(torchvision_parameters)[:, [1, 0, 3, 2]] / 500
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    assert torch.allclose(
        boxes.quantile(quantiles, dim=0), expected_boxes.quantile(quantiles, dim=0), atol=0.025
    )
    assert (boxes[:, :2] + boxes[:, 2:]).max() <= 1


@pytest.mark.parametrize("flip", [False, True])
def test_strong_augmentation_applies_transforms_with_expected_probabilities(flip):
    ramp = torch.linspace(0.3, 0.6, 8) * torch.tensor([1, 0.7, 0.4]).view(3, 1, 1)
    views = augment.apply_strong_augmentation(ramp.expand(2000, 3, 8, 8), 6, flip)
    red = views[:, 0, 0, 0]
    green = views[:, 1, 0, 0]
    is_gray = (red - green).abs() < 1e-5
    has_same_color = (green / red - 0.7).abs() < 1e-5
    is_flipped = red > views[:, 0, 0, -1]
    frequencies = [mask.float().mean().item() for mask in (is_gray, has_same_color, is_flipped)]
    assert frequencies == pytest.approx([0.2, 0.2 * 0.8, 0.5 if flip else 0], abs=0.03)


def test_strong_augmentation_does_not_synchronize_with_device():
    views = augment.apply_strong_augmentation(torch.empty(4, 3, 32, 32, device="meta"), 28, flip=True)
    assert views.shape == (4, 3, 28, 28)  # Reading a value of a `meta` tensor would raise.
