"""CoWA as a TLlib example script: it trains or loads a source model, and adapts it to the target.

python cowa.py data/office31 -d Office31 -s A -t W -a resnet50 --log logs/cowa/Office31_A2W
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, StackDataset
from torchvision import transforms

from cowa_plugin import host, jmds
from cowa_plugin.losses import Mix, SuppressedCrossEntropyLoss, WeightMixupLoss

host.install()

from tllib.modules.classifier import Classifier  # noqa: E402
from tllib.utils.analysis import a_distance, tsne  # noqa: E402
from tllib.utils.data import ForeverDataIterator  # noqa: E402
from tllib.utils.logger import CompleteLogger  # noqa: E402
from tllib.vision import datasets, models  # noqa: E402

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DATASET_NAMES = ("Office31", "OfficeHome", "VisDA2017", "DomainNet", "PACS", "ImageNetR", "ImageNetSketch")


def create_transform(size, is_training):
    crop = [transforms.RandomCrop(size), transforms.RandomHorizontalFlip()]
    return transforms.Compose(
        [
            transforms.Resize((size * 8 // 7,) * 2),
            *(crop if is_training else [transforms.CenterCrop(size)]),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def load_domains(args, domains, is_training=False, **options):
    transform = create_transform(args.resize_size, is_training)
    dataset_class = getattr(datasets, args.data)
    return ConcatDataset([dataset_class(args.root, name, transform=transform, **options) for name in domains])


def create_batch_iterator(args, dataset):
    batch_size = min(args.batch_size, len(dataset))
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=args.workers, drop_last=True)
    return ForeverDataIterator(loader)


def create_classifier(args, class_count):
    needs_imagenet_weights = args.phase == "train" and not (args.scratch or args.pretrained)
    backbone = getattr(models, args.arch)(pretrained=needs_imagenet_weights)
    if not args.bottleneck_dim:
        return Classifier(backbone, class_count)
    bottleneck = nn.Sequential(
        nn.Linear(backbone.out_features, args.bottleneck_dim), nn.BatchNorm1d(args.bottleneck_dim)
    )
    return Classifier(backbone, class_count, bottleneck, args.bottleneck_dim)


def create_optimizer(args, classifier, head_lr_scale):
    groups = [
        {"params": classifier.backbone.parameters(), "lr": args.lr * (1 if args.scratch else 0.1)},
        {"params": classifier.bottleneck.parameters()},
        {"params": classifier.head.parameters(), "lr": args.lr * head_lr_scale},
    ]
    return torch.optim.SGD(groups, args.lr, momentum=0.9, weight_decay=1e-3, nesterov=True)


@torch.no_grad()
def compute_outputs(args, classifier, dataset):
    """Return the features, logits and true labels of `dataset`."""
    classifier.eval()
    batches = []
    for images, labels in DataLoader(dataset, args.batch_size, num_workers=args.workers):
        features = classifier.bottleneck(classifier.pool_layer(classifier.backbone(images.to(DEVICE))))
        batches.append((features, classifier.head(features), labels.to(DEVICE)))
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]


def compute_accuracy(logits, labels):
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def train_source_model(args, classifier):
    source = load_domains(args, args.source, is_training=True)
    batches = create_batch_iterator(args, source)
    optimizer = create_optimizer(args, classifier, head_lr_scale=1.0)
    classifier.train()
    for epoch in range(args.pretrain_epochs):
        for _ in range(args.iters_per_epoch or len(batches)):
            images, labels = next(batches)
            logits, _ = classifier(images.to(DEVICE))
            loss = nn.functional.cross_entropy(logits, labels.to(DEVICE), label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"source epoch {epoch}: loss {loss.item():.3f}")


def adapt_classifier(args, classifier):
    """Train on the target's pseudo-labels. Its true labels are only used for the printed accuracy."""
    target = load_domains(args, args.target)
    augmented_target = load_domains(args, args.target, is_training=True)
    # Two reads of one index give two random views.
    batches = create_batch_iterator(
        args, StackDataset(augmented_target, augmented_target, range(len(target)))
    )
    optimizer = create_optimizer(args, classifier, head_lr_scale=0.1)
    sce_loss, mixup_loss = SuppressedCrossEntropyLoss(), WeightMixupLoss()
    for epoch in range(args.epochs):
        features, logits, true_labels = compute_outputs(args, classifier, target)
        pseudo_labels, scores = jmds(features, logits)
        classifier.train()
        for _ in range(args.iters_per_epoch or len(batches)):
            (first_view, _), (second_view, _), indices = next(batches)
            first_view, second_view = first_view.to(DEVICE), second_view.to(DEVICE)
            labels, weights = pseudo_labels[indices], scores[indices]
            mix = Mix.draw(len(indices), args.alpha, DEVICE)
            loss = (
                sce_loss(classifier(first_view)[0], labels, weights)
                + sce_loss(classifier(second_view)[0], labels, weights)
                + mixup_loss(classifier(mix.blend(first_view))[0], labels, weights, mix)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(
            f"epoch {epoch}: initial acc1 {compute_accuracy(logits, true_labels):.1f}, loss {loss.item():.3f}"
        )


def main(args):
    logger = CompleteLogger(args.log, args.phase)
    print(args)
    torch.manual_seed(args.seed)
    test_set = load_domains(args, args.target, **({"split": "test"} if args.data == "DomainNet" else {}))
    classifier = create_classifier(args, test_set.datasets[0].num_classes).to(DEVICE)
    # Only the last epoch is saved, because selecting the best one would use the target's labels.
    checkpoint_path = logger.get_checkpoint_path("latest")
    if args.phase == "train":
        if args.pretrained:
            classifier.load_state_dict(torch.load(args.pretrained, map_location=DEVICE))
        else:
            train_source_model(args, classifier)
            torch.save(classifier.state_dict(), logger.get_checkpoint_path("source"))
        adapt_classifier(args, classifier)
        torch.save(classifier.state_dict(), checkpoint_path)
    else:
        classifier.load_state_dict(torch.load(checkpoint_path, map_location=DEVICE))

    features, logits, labels = compute_outputs(args, classifier, test_set)
    print(f"test_acc1 = {compute_accuracy(logits, labels):.1f}")
    if args.phase == "analysis":
        source_features = compute_outputs(args, classifier, load_domains(args, args.source))[0].cpu()
        tsne.visualize(source_features, features.cpu(), Path(logger.visualize_directory, "TSNE.pdf"))
        print(
            "A-distance =",
            float(a_distance.calculate(source_features, features.cpu(), DEVICE, progress=False)),
        )


def parse_arguments():
    parser = argparse.ArgumentParser(description="CoWA for source-free domain adaptation")
    add = parser.add_argument
    add("root", metavar="DIR", help="dataset directory")
    add("-d", "--data", default="Office31", choices=DATASET_NAMES)
    add("-s", "--source", nargs="+", help="source domains; not needed to adapt --pretrained")
    add("-t", "--target", nargs="+", required=True, help="target domains")
    add("-a", "--arch", default="resnet18", choices=models.resnet.__all__[1:])
    add("--resize-size", type=int, default=224, help="crop size in pixels")
    add("--bottleneck-dim", type=int, default=256, help="0 for none, as in a checkpoint of erm.py")
    add("--scratch", action="store_true", help="start from random weights")
    add("--pretrained", metavar="FILE", help="source checkpoint; default: train one on --source")
    add("--pretrain-epochs", type=int, default=20, help="source training epochs")
    add("--epochs", type=int, default=30, help="adaptation epochs")
    add("-i", "--iters-per-epoch", type=int, help="default: one pass over the data")
    add("-b", "--batch-size", type=int, default=64)
    add("--lr", type=float, default=0.01, help="learning rate of the bottleneck")
    add("--alpha", type=float, default=16.0, help="mixup draws from Beta(alpha, alpha)")
    add("-j", "--workers", type=int, default=2)
    add("--seed", type=int, default=0)
    add("--log", default="cowa", help="directory for logs and checkpoints")
    add("--phase", default="train", choices=("train", "test", "analysis"))
    args = parser.parse_args()
    if not args.source and (args.phase == "analysis" or (args.phase == "train" and not args.pretrained)):
        parser.error("--source is required to train a source model, and for --phase analysis")
    return args


if __name__ == "__main__":
    main(parse_arguments())
