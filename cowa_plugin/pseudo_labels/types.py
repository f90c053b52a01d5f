"""The inputs and outputs of `PseudoLabeler`, for N samples and K classes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from cowa_plugin.data.inputs import BatchSource


@dataclass(frozen=True, eq=False)
class TargetOutputs:
    """The source model's outputs on the full target."""

    logits: Tensor
    """N x K, with no class masked."""
    embeddings: Tensor
    """N x E whitened PCA features of the backbone and any teacher models."""
    class_mask: Tensor
    """K booleans: the classes that the model may predict."""


@dataclass(frozen=True, eq=False)
class SideInformation:
    """What is known about the target besides its inputs. A method receives it as `self.hints`."""

    answers: Tensor
    """N user-provided labels: a class index, `UNKNOWN` or `UNLABELED`."""
    class_shares: Tensor | None = None
    """The class prior: K proportions that sum to 1."""
    guide_features: Sequence[BatchSource] = ()
    """Each teacher model's features."""
    name_cosines: Tensor | None = None
    """CLIP's N x K zero-shot cosine similarities between the images and the class names."""
    is_source_domain: bool = False
    """Whether a test against the model's source statistics found no covariate shift."""

    @property
    def is_informative(self) -> bool:
        """Whether there is a user label, a class prior or a teacher."""
        return bool(self.guide_features or self.class_shares is not None or (self.answers >= 0).any())


@dataclass(frozen=True, eq=False)
class PseudoLabels:
    """The result of `PseudoLabeler.predict_labels`."""

    posterior: Tensor
    """N x (K + 1) probabilities, of which the last column is "unknown"."""
    labels: Tensor
    """N class indices, with `UNKNOWN` for unknown samples."""
    weights: Tensor
    """N loss weights, with 0 for unknown samples."""
    class_mask: Tensor
    """K booleans: the classes that the side information allows and that pass the class filter."""
    majority_class_mask: Tensor
    """The subset of `class_mask` with enough samples for clustering."""
    differs_from_source: bool
    """Whether any label differs from the source model's prediction."""
    is_balanced_shift: bool
    """Whether the target is shifted from the source, with near-uniform classes and no user labels."""
    messages: Sequence[str]
    """Diagnostics for the user."""
