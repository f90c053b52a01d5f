"""Split a pair of domains by class name into a closed-set, partial-set, open-set or open-partial task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cowa_plugin.data.dataset import Dataset
from cowa_plugin.data.decoding import drop_corrupt_images
from cowa_plugin.data.domain import Domain, check_classes
from cowa_plugin.data.labels import check_source_labels, resolve_target_labels
from cowa_plugin.data.names import ClassIndex, normalize_class_name, normalize_name
from cowa_plugin.data.subset import Subset
from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.fingerprints import compute_hash
from cowa_plugin.settings import SETTINGS, Setting

DEFAULT_SOURCE_NAME = "model"
"""The source name for `--source-model` without `--source`."""


@dataclass(frozen=True, eq=False)
class Task:
    setting: Setting
    source_name: str
    target_name: str
    classes: tuple[str, ...]
    source: Subset | None
    """`None` if the user provides the source model."""
    target: Subset
    test: Subset
    split: str = ""
    """Identifies a non-standard task: custom shared classes or combined sources."""
    scenario: str = ""
    """Identifies how a study subsampled the target."""

    @property
    def subsets(self) -> list[Subset]:
        return [subset for subset in (self.source, self.target, self.test) if subset]

    @property
    def is_transductive(self) -> bool:
        """Whether the test images are the target images used for adaptation."""
        return self.test.domain is self.target.domain

    def subsample_target(self, scenario: str, selection: Tensor) -> Task:
        """Return a task with only the target images in `selection`: a mask, or indices in any order."""
        target = self.target.select_samples(torch.arange(len(self.target.indices))[selection].sort().values)
        return replace(self, scenario=scenario, target=target, test=target)


class DomainPair(NamedTuple):
    source: str
    target: str


def select_domain_pairs(
    dataset: Dataset, sources: Sequence[str], targets: Sequence[str], has_user_model: bool = False
) -> list[DomainPair]:
    """Pair `sources` with `targets`. With `has_user_model`, the source domain need not exist on disk."""
    domains = dataset.domains()
    aliases = {**dataset.get_domain_aliases(), **{domain: domain for domain in domains}}

    def resolve_domains(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(aliases[_match_name("domain", name, list(aliases))] for name in names))

    if has_user_model:
        if len(sources) > 1:
            raise CowaError(f"--source-model takes one --source, not {len(sources)}")
        name = sources[0] if sources else DEFAULT_SOURCE_NAME
        sources = resolve_domains([name]) if normalize_name(name) in map(normalize_name, aliases) else [name]
        targets = resolve_domains(targets) or list(filter(dataset.has_domain, domains))
        if not targets:
            raise CowaError(f"{dataset.root} has no domain with images; {dataset.describe_layout()}")
    elif len(domains) < 2:
        raise CowaError(
            f"{dataset.root} needs 2 domains with images, not {len(domains)}; {dataset.describe_layout()}"
        )
    elif not sources and not targets:
        return [DomainPair(*pair) for pair in dataset.list_domain_pairs()]
    else:
        sources = resolve_domains(sources) or domains
        targets = resolve_domains(targets) or domains
    if pairs := [DomainPair(source, target) for source in sources for target in targets if source != target]:
        return pairs
    raise CowaError(f"--source and --target name the same domain: {targets[0]}")


def _match_name(category: str, name: str, choices: Sequence[str]) -> str:
    """Return the choice that equals `name`, exactly or after normalization."""
    if name in choices:
        return name
    for choice in choices:
        if normalize_name(choice) == normalize_name(name):
            return choice
    raise create_choice_error(category, name, choices)


@dataclass
class TaskBuilder:
    """Builds the tasks of a dataset, and reads each domain once."""

    dataset: Dataset
    model_classes: Sequence[str] = ()
    """The class names of `--source-model`, if any."""
    skip_corrupt: bool = False
    skipped_images: dict[str, str] = field(default_factory=dict)
    _domain_cache: dict[tuple[str, bool], Domain | None] = field(default_factory=dict)
    combined_sources: dict[str, list[str]] = field(default_factory=dict)
    """The domain names of each combined source."""

    def combine_sources(self, pairs: Sequence[DomainPair]) -> list[DomainPair]:
        """Return one pair per target, whose source is the union of that target's sources in `pairs`."""
        domains = self.dataset.domains()
        combined_pairs = []
        for target in dict.fromkeys(pair.target for pair in pairs):
            sources = [domain for domain in domains if DomainPair(domain, target) in pairs]
            if len(sources) < 2:
                raise CowaError(
                    f"--combine-sources needs two sources for each target, but {target} has only {sources[0]}"
                )
            name = "+".join(sources)
            if name in domains:
                raise CowaError(f"the domain {name} has the same name as the combined sources; rename it")
            for source in sources:
                check_source_labels(self._read_domain(source), f"the source {source}")
            self._domain_cache[name, False] = _merge_domains(list(map(self._read_domain, sources)))
            self.combined_sources[name] = sources
            combined_pairs.append(DomainPair(name, target))
        return combined_pairs

    def build_task(self, pair: DomainPair, setting: Setting, shared_classes: Sequence[str] = ()) -> Task:
        """Build a task. `shared_classes` sets the target classes in `pda` and the known classes in `oda`."""
        if setting not in ("pda", "oda"):
            shared_classes = ()
        source = None if self.model_classes else self._read_domain(pair.source)
        domains = [self._read_domain(pair.target), self._read_domain(pair.target, is_test=True)]
        classes = (
            self._get_source_classes(source, pair, setting, domains) if source else list(self.model_classes)
        )
        # Without a separate test split, both must remain one object: `Task.is_transductive` tests identity.
        relabeled = {domain: resolve_target_labels(domain, classes, pair.target) for domain in set(domains)}
        target_domain, test_domain = (relabeled[domain] for domain in domains)

        split_names, source_private_classes = self._get_class_split(setting, shared_classes)
        split_classes = {_match_name(f"class of {pair.source}", name, classes) for name in split_names}
        if SETTINGS[setting].open and split_classes:
            if not source and len(split_classes) < len(set(classes)):
                raise CowaError("in oda the known classes are those of --source-model; omit --shared-classes")
            classes = [name for name in classes if name in split_classes]
        check_classes(classes, f"the source {pair.source}")
        if target_domain.has_labels_in(classes) and not split_classes:
            _validate_class_overlap(setting, classes, target_domain, f"{pair.source} to {pair.target}")

        target_classes = split_classes if setting == "pda" else set()
        target = _select_classes(target_domain, classes, target_classes, source_private_classes)
        test = _select_classes(test_domain, classes, target_classes, source_private_classes)
        if not (len(target.indices) and len(test.indices)):
            raise CowaError(f"{pair.target} has no image of the classes {', '.join(sorted(split_classes))}")
        source_subset = _select_classes(source, classes, set(classes)) if source else None
        split_changes = ["combined sources"] if pair.source in self.combined_sources else []
        if shared_classes:
            split_changes.append(f"split {compute_hash(sorted(split_classes))[:6]}")
        return Task(setting, *pair, tuple(classes), source_subset, target, test, ", ".join(split_changes))

    def _read_domain(self, name: str, is_test: bool = False) -> Domain:
        """Return the domain, or with `is_test` its test split if it has one."""
        if (name, is_test) not in self._domain_cache:
            domain = self.dataset.read_test(name) if is_test else self.dataset.read(name)
            if domain and self.skip_corrupt:
                domain, skipped_images = drop_corrupt_images(domain)
                self.skipped_images |= skipped_images
            self._domain_cache[name, is_test] = domain and domain.sort_by_content()
        return self._domain_cache[name, is_test] or self._read_domain(name)

    def _get_class_split(
        self, setting: Setting, shared_classes: Sequence[str]
    ) -> tuple[Sequence[str], Sequence[str]]:
        """Return the class names that define the split, and those of them that only the source has."""
        if shared_classes:
            return shared_classes, ()
        # In an open set, the classes of `--source-model` take precedence over the standard split.
        if setting == "pda" or (setting == "oda" and not self.model_classes):
            return self.dataset.get_shared_classes(setting) or (), ()
        if setting == "opda" and not self.model_classes and (split := self.dataset.get_open_partial_split()):
            return [*split[0], *split[1]], split[1]
        return (), ()

    def _get_source_classes(
        self, source: Domain, pair: DomainPair, setting: Setting, targets: list[Domain]
    ) -> list[str]:
        """Return the source classes and, except in an open set, dataset classes that only `targets` have."""
        check_source_labels(source, f"the source {pair.source}")
        source_classes = list(self.dataset.list_source_classes(source))
        present_classes = set(source_classes).union(*(target.labels for target in targets))
        source_names = self.combined_sources.get(pair.source, [pair.source])
        dataset_classes = max(map(self.dataset.list_all_classes, source_names), key=len)
        classes = [name for name in dataset_classes if name in present_classes]
        return classes if source_classes and classes and not SETTINGS[setting].open else source_classes


def _merge_domains(domains: Sequence[Domain]) -> Domain:
    """Concatenate `domains`. Each class keeps its name from the first domain that has it."""
    canonical_names: dict[str, str] = {}
    labels: list[str] = []
    for domain in domains:
        names = {
            name: canonical_names.get(normalize_class_name(name), name) for name in domain.list_classes()
        }
        canonical_names |= {normalize_class_name(name): name for name in names.values()}
        labels += (names[label] for label in domain.labels)
    images = tuple(image for domain in domains for image in domain.images)
    return Domain(images, tuple(labels)).sort_by_content()


def _validate_class_overlap(setting: Setting, classes: Sequence[str], target: Domain, task_name: str) -> None:
    """Raise if the class directories alone define the split, and it is inconsistent with `setting`."""
    class_index = ClassIndex(classes)
    target_classes = target.list_classes()
    unknown_classes = sorted(name for name in target_classes if name not in class_index)
    shared_labels = {class_index.get_index(name, task_name) for name in target_classes if name in class_index}
    shift = SETTINGS[setting]
    if unknown_classes and not shift.open:
        raise CowaError(
            f"{task_name}: the source has no class {', '.join(unknown_classes)}; "
            "rename it, or use --setting oda"
        )
    if (shift.open and not unknown_classes) or (shift.partial and len(shared_labels) == len(classes)):
        remedy = "each domain needs private classes" if setting == "opda" else "specify --shared-classes"
        raise CowaError(f"{task_name} has no standard {setting} split; {remedy}")


def _select_classes(
    domain: Domain, classes: Sequence[str], included: set[str], excluded: Sequence[str] = ()
) -> Subset:
    """Select the `included` classes, or else all but the `excluded`. Labels outside `classes` are unknown."""
    subset = Subset.from_domain(domain, classes)
    if subset.labels is None or not (included or excluded):
        return subset
    labels = torch.tensor(list(map(classes.index, included or excluded)))
    return subset.select_samples(torch.isin(subset.labels, labels, invert=not included))
