"""Maximum input sizes. They exceed realistic use, and are checked before memory is allocated."""

from cowa_plugin.errors import CowaError

MAX_PIXEL_COUNT = 175_000_000
"""Per image. Pillow's limit is slightly higher."""
MAX_IMAGE_COUNT = 2_000_000
"""Per directory or image list. ImageNet has 1.3 million."""
MAX_LIST_BYTES = 256 * 2**20
MAX_CLASS_COUNT = 25_000
"""ImageNet-21k has under 22,000."""
MAX_IMAGE_SIZE = 2048
"""The side length in pixels to which a saved model may resize its images."""
MAX_CELL_COUNT = 50_000_000
"""Rows times columns of a table."""
MAX_FEATURE_DIM = 16_384
"""The input dimension of a head that is adapted. An inserted layer of this dimension takes 1 GiB."""
MAX_ADAPTED_LOGIT_COUNT = 250_000_000
"""Samples times classes. Adaptation keeps several float32 matrices of this size."""
MAX_PREDICTED_LOGIT_COUNT = 2_000_000_000


def check_adaptation_size(sample_count: int, feature_dim: int, class_count: int) -> None:
    check_limit(feature_dim, MAX_FEATURE_DIM, f"the head's input ({feature_dim:,})", "dimensions")
    check_logit_count(sample_count, class_count, MAX_ADAPTED_LOGIT_COUNT)


def check_logit_count(sample_count: int, class_count: int, max_count: int) -> None:
    location = f"the target ({sample_count:,} samples times {class_count:,} classes)"
    check_limit(sample_count * class_count, max_count, location, "logits")


def check_limit(count: int, max_count: int, location: object, unit: str) -> None:
    if count > max_count:
        raise CowaError(f"{location} has more than {max_count:,} {unit}, which is the limit")
