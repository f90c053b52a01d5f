"""Adapt a TLlib `Classifier` to Office-31's Webcam with CoWA, in a custom training loop.

python host_classifier.py OFFICE31_ROOT SOURCE_WEIGHTS ADAPTED_WEIGHTS [EPOCHS]
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset
from torchvision import transforms

from cowa_plugin import host, jmds
from cowa_plugin.data.standard import Office31
from cowa_plugin.losses import Mix, SuppressedCrossEntropyLoss, WeightMixupLoss

TO_TENSOR = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)
RESIZE = transforms.Resize((256, 256))
AUGMENT = transforms.Compose([RESIZE, transforms.RandomCrop(224), transforms.RandomHorizontalFlip()])


def compute_outputs(classifier, images):
    """Return features and logits. In eval mode, TLlib's `forward` returns only the logits."""
    pool = getattr(classifier, "pool_layer", nn.Identity())  # dalib's backbones include pooling.
    features = classifier.bottleneck(pool(classifier.backbone(images)))
    return features, classifier.head(features)


def adapt_classifier(classifier, root, epochs):
    webcam = Office31(root)
    test_transform = transforms.Compose([RESIZE, transforms.CenterCrop(224), TO_TENSOR])
    test_set = webcam.image_list("W", transform=test_transform)
    train_set = webcam.image_list("W", transform=transforms.Compose([AUGMENT, TO_TENSOR]))
    indexed_train_set = StackDataset(train_set, range(len(train_set)))
    train_loader = DataLoader(indexed_train_set, min(64, len(train_set)), shuffle=True, drop_last=True)

    device = next(classifier.parameters()).device
    parameter_groups = [{"params": classifier.bottleneck.parameters(), "lr": 1e-2}]
    parameter_groups += [{"params": module.parameters()} for module in (classifier.backbone, classifier.head)]
    optimizer = torch.optim.SGD(parameter_groups, lr=1e-3, momentum=0.9, weight_decay=1e-3, nesterov=True)
    sce_loss, mixup_loss = SuppressedCrossEntropyLoss(), WeightMixupLoss()

    for _ in range(epochs):
        classifier.eval()
        with torch.no_grad():
            batch_outputs = [
                compute_outputs(classifier, images.to(device)) for images, _ in DataLoader(test_set, 64)
            ]
        all_labels, all_scores = jmds(*map(torch.cat, zip(*batch_outputs, strict=True)))

        classifier.train()
        for (images, _), indices in train_loader:
            images, labels, scores = images.to(device), all_labels[indices], all_scores[indices]
            second_view = torch.stack([AUGMENT(image) for image in images])
            mix = Mix.draw(len(images), alpha=16.0, device=device)
            optimizer.zero_grad()
            sce_loss(classifier(images)[0], labels, scores).backward()
            sce_loss(classifier(second_view)[0], labels, scores).backward()
            mixup_loss(classifier(mix.blend(images))[0], labels, scores, mix).backward()
            optimizer.step()


def main(root, source_weights, adapted_weights, epochs="30"):
    # `host.load("alignment.dann")` is `tllib.alignment.dann`, patched for compatibility with current PyTorch.
    backbone = host.load("vision.models").resnet50()
    classifier = host.load("alignment.dann").ImageClassifier(backbone, num_classes=31)
    classifier.load_state_dict(torch.load(source_weights, map_location="cpu", weights_only=True))
    adapt_classifier(classifier.to("cuda" if torch.cuda.is_available() else "cpu"), Path(root), int(epochs))
    torch.save(classifier.state_dict(), adapted_weights)


if __name__ == "__main__":
    main(*sys.argv[1:])
