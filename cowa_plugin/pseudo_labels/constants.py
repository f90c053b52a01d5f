"""The tuned constants of the pseudo-labeler and of the trainer of `cowa+`, apart from the weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TunedConstants:
    source_label_bias: float = -0.3
    """Added to the decision score of the source label, without labels or a prior. Higher is safer."""
    unknown_bias_range: float = 3.0
    """How far `expect_unknowns`, from 0 to 1, moves the decision score of "unknown". 0.5 leaves it as is."""
    min_class_presence: float = 0.25
    """It is below one half, because dropping a present class costs more than keeping an absent one."""
    min_class_support: float = 1.25
    """The relative size plus the relative margin that a small class needs beside balanced classes."""
    majority_class_size: float = 0.3
    """A majority class has this fraction of the size of the average sample's class."""
    balance_tolerance: float = 0.04
    """The largest relative distance of a balanced target's label entropy from the uniform entropy."""
    min_balanced_sample_count: int = 200
    """The number of samples needed to show that a target is balanced."""
    zero_shot_scale_range: tuple[float, float] = (0.01, 0.016)
    """CLIP's reliability rises over this range of the deviation of its similarities across images."""
    zero_shot_correlation_range: tuple[float, float] = (0.05, 0.2)
    """It also rises over this range of their correlation with the logits, which wrong class names lack."""
    zero_shot_model_weight: float = 0.4
    """The source model's weight relative to CLIP's, at equal margins."""
    loss_temperature: float = 0.25
    """In units of the logit scale. It is low, so that the loss vanishes once a label is top-1."""
    logit_adjustment: float = 0.5
    """The multiple of a class's log size that the loss adds to its logit."""
    mixup_alpha: float = 0.3
    """With the stronger mixing of CoWA's `alpha`, the model would underfit its labels."""


CONSTANTS = TunedConstants()
