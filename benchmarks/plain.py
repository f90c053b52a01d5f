"""The baseline of `speed.py`: a direct implementation of CoWA-JMDS in float32 and NCHW memory format."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader


def compute_jmds(features, logits):
    features = functional.normalize(features, dim=1)
    ridge = 1e-6 * torch.eye(features.shape[1], device=features.device)
    posterior = probabilities = logits.softmax(1)
    for is_first_iteration in (True, False):
        log_joint = []
        for responsibility in posterior.T:
            offsets = features - responsibility @ features / responsibility.sum()
            weights = torch.ones_like(responsibility) if is_first_iteration else responsibility
            covariance = (weights[:, None] * offsets).T @ offsets / weights.sum() + ridge
            distances = (offsets @ covariance.inverse() * offsets).sum(1)
            log_joint.append(responsibility.sum().log() - (distances + covariance.logdet()) / 2)
        log_posterior = torch.stack(log_joint, dim=1).log_softmax(1)
        posterior = log_posterior.exp().clamp_min(1e-20)
    top_values, labels = log_posterior.topk(2)
    margins = top_values[:, 0] - top_values[:, 1]
    return labels[:, 0], margins / margins.max() * probabilities.gather(1, labels[:, :1])[:, 0]


def _create_classifier(name, class_count, device, **options):
    import timm

    backbone = timm.create_model(name, pretrained=True, num_classes=0, **options)
    layers = nn.Linear(backbone.num_features, 256), nn.BatchNorm1d(256), nn.Linear(256, class_count)
    return nn.Sequential(backbone, *layers).to(device)


def create_resnet(class_count, device):
    return _create_classifier("resnet50.tv_in1k", class_count, device)


def create_dinov2(class_count, device):
    return _create_classifier("vit_small_patch14_dinov2.lvd142m", class_count, device, img_size=224)


class IndexedImageDataset:
    """Returns (image, index) for the images in `directory`, and decodes them on every access."""

    def __init__(self, directory, training=False):
        from torchvision import datasets, transforms

        steps = [transforms.Resize((256, 256))]
        if training:
            steps += [transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
        else:
            steps += [transforms.CenterCrop(224)]
        steps += [transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]
        self.dataset = datasets.ImageFolder(directory, transforms.Compose(steps))

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index][0], index


@torch.no_grad()
def compute_outputs(model, directory):
    feature_extractor, head = model.eval()[:-1], model[-1]
    loader = DataLoader(IndexedImageDataset(directory), 64)
    features = torch.cat([feature_extractor(images.to(head.weight.device)) for images, _ in loader])
    return features, head(features)


def train_epoch(model, loader, labels, weights):
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-3, 0.9, weight_decay=1e-3, nesterov=True)
    for images, indices in loader:
        mixup_lambda = torch.distributions.Beta(0.2, 0.2).sample((len(indices),)).to(labels.device)
        permutation = torch.randperm(len(indices))
        images = images.to(labels.device)
        logits = model(images[permutation].lerp(images, mixup_lambda[:, None, None, None]))
        losses = functional.cross_entropy(logits, labels[indices], reduction="none")
        permuted_losses = functional.cross_entropy(logits, labels[indices[permutation]], reduction="none")
        mixed_weights = weights[indices[permutation]].lerp(weights[indices], mixup_lambda)
        loss = (mixed_weights * permuted_losses.lerp(losses, mixup_lambda)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def adapt_one_epoch(model, directory):
    labels, weights = compute_jmds(*compute_outputs(model, directory))
    loader = DataLoader(IndexedImageDataset(directory, training=True), 64, shuffle=True)
    train_epoch(model, loader, labels, weights)
    return compute_outputs(model, directory)[1].argmax(1).cpu()
