"""GLC: one-vs-all clustering for open and open-partial sets."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from cowa_plugin.config import create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.methods import source_free
from cowa_plugin.methods.neighborhood import BankMethod
from cowa_plugin.methods.registry import register_method
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.scoring import UNKNOWN
from cowa_plugin.scoring.centroids import compute_kmeans_centroids
from cowa_plugin.scoring.neighbors import find_nearest_neighbors
from cowa_plugin.scoring.pca import subsample_indices
from cowa_plugin.scoring.unknowns import EntropyDetector
from cowa_plugin.settings import Setting

CLUSTER_COUNT_FACTORS = (0.25, 0.5, 1, 2, 3)  # The candidate cluster counts, as multiples of the class count.
MAX_TSNE_SAMPLE_COUNT = 5000


@dataclass(frozen=True)
class GlcConfig(source_free.Config):
    """From ispc-lab/GLC: `scripts/train_target_OSDA.sh` and `train_target_OPDA.sh`, on Office-31."""

    epochs: int = 50
    lr: float = 1e-3
    pseudo_weight: float = 0.3
    neighbours: int = create_bounded_field(4, minimum=1)
    rho: float = create_bounded_field(0.75, maximum=1)
    """The factor on the cosine similarity to a class that the model never predicts."""
    entropy_threshold: float = create_bounded_field(0.55, maximum=1)


@register_method("glc", replaceable=True)
class Glc(BankMethod[GlcConfig]):
    """Global and local clustering (Qu et al., CVPR 2023), scored at its last epoch."""

    settings = ("oda", "opda")
    Config = GlcConfig
    clusters: Tensor

    def __init__(self, config: GlcConfig, setting: Setting, model: Classifier, target: BatchSource) -> None:
        super().__init__(config, setting, model, target)
        self.register_buffer("clusters", torch.tensor(0))

    def make_optimizers(self) -> list[Optimizer]:
        self.model.head.requires_grad_(False)
        return super().make_optimizers()

    def start_epoch(self) -> None:
        features, logits = self.compute_target_outputs()
        self._update_banks(slice(None), features, logits)
        if self.epoch == 0:
            self.clusters.fill_(estimate_cluster_count(self.feature_bank, logits.shape[1]))
        self.labels = predict_one_vs_all_labels(
            self.feature_bank, self.prediction_bank, int(self.clusters), self.config.rho
        )

    def compute_bank_loss(self, indices: Tensor, logits: Tensor) -> Tensor:
        labels = self.labels[indices]
        targets = functional.one_hot(labels.clamp_min(0), logits.shape[1]).float()
        targets.masked_fill_(labels[:, None] == UNKNOWN, 1 / logits.shape[1])
        neighbor_predictions = self.prediction_bank[
            find_nearest_neighbors(self.feature_bank, self.config.neighbours, indices)
        ]
        local_targets = neighbor_predictions.sum(1) / max(1, neighbor_predictions.shape[1])
        global_loss = self.config.pseudo_weight * functional.cross_entropy(logits, targets)
        local_loss = functional.cross_entropy(logits, local_targets)
        return self.log("global", global_loss) + self.log("local", local_loss)

    def finish_training(self) -> None:
        self.model.detector = detector = EntropyDetector().to(self.inputs.device)
        detector.threshold.fill_(self.config.entropy_threshold)


def estimate_cluster_count(features: Tensor, num_classes: int) -> int:
    """Return the cluster count with the best silhouette score on a t-SNE embedding of `features`."""
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE
    from sklearn.metrics import silhouette_score

    samples = features[subsample_indices(len(features), MAX_TSNE_SAMPLE_COUNT)].cpu().numpy()
    counts = {max(2, int(num_classes * factor)) for factor in CLUSTER_COUNT_FACTORS}
    counts = {count for count in counts if count < len(samples)}
    if not counts:
        return 2
    embedding = TSNE(perplexity=min(30, len(samples) - 1), random_state=0).fit_transform(samples)
    return max(
        sorted(counts),
        key=lambda count: silhouette_score(embedding, KMeans(count, random_state=0).fit_predict(embedding)),
    )


def predict_one_vs_all_labels(
    features: Tensor, probabilities: Tensor, cluster_count: int, rho: float
) -> Tensor:
    """Return each sample's nearest class, or `UNKNOWN` if a negative prototype of that class is nearer."""
    top_probabilities, positive_indices = probabilities.topk(max(1, len(features) // cluster_count), dim=0)
    prototypes = functional.normalize(features[positive_indices].mean(0), dim=1)
    similarities, labels = (features @ prototypes.T).max(1)
    similarities *= (rho + (1 - rho) * top_probabilities.mean(0))[labels]
    is_negative = torch.ones_like(probabilities, dtype=torch.bool).scatter_(0, positive_indices, False)
    negative_similarities = torch.full_like(similarities, -1)
    if len(positive_indices) < len(features):
        for label in labels.unique():
            mask = labels == label
            negative_prototypes = compute_kmeans_centroids(features[is_negative[:, label]], cluster_count)
            negative_similarities[mask] = (features[mask] @ negative_prototypes.T).amax(1)
    return labels.masked_fill(negative_similarities > similarities, UNKNOWN)
