"""Published algorithms and numeric primitives on features and logits, with no training and no file I/O."""

from typing import TypedDict

UNKNOWN = -1
"""The label of a sample that belongs to none of the model's classes."""
UNLABELED = -2
"""The placeholder for a sample that has no user-provided label."""
UNKNOWN_NAME = "unknown"


class AccuracyComparison(TypedDict):
    """The accuracy of the source model and the adapted model on held-out user labels."""

    answers: int
    """The number of held-out labels."""
    before: float
    after: float
    """The accuracy before and after adaptation, in percent."""
    low: float
    high: float
    """The 95% confidence interval of the accuracy gain on the full target, in percentage points."""
