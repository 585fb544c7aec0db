"""The metrics that a report draws: their sections, their titles with units, and the notes on how to read them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ChartSection:
    heading: str
    titles: Mapping[str, str] = field(default_factory=dict)  # by metric
    # For metrics whose names end in a name that the user chose, which takes the place of `{}` in the title.
    titles_by_prefix: Mapping[str, str] = field(default_factory=dict)
    note: str = ""

    def title(self, metric: str) -> str | None:
        """None if the metric does not belong to this section."""
        for prefix, title in self.titles_by_prefix.items():
            if metric.startswith(prefix):
                return title.format(metric.removeprefix(prefix))
        return self.titles.get(metric)

    def charted(self, recorded: Iterable[str]) -> dict[str, str]:
        """The titles by metric, in the order of the charts. Prefixes are looked for among the `recorded` metrics."""
        titles = dict(self.titles)
        for metric in recorded:
            if title := self.title(metric):
                titles[metric] = title
        return titles


SCORES = ChartSection(
    "Scores",
    {
        "score": "Overall score (%)",
        "score_knn": "Standardised k-NN accuracy (%)",
        "score_logistic": "Logistic probe accuracy (%)",
        "score_few_shot": "5-shot accuracy (%)",
        "knn": "Raw k-NN accuracy (%)",
        "dense_miou": "Segmentation probe mIoU (%)",
        "cls_patch_similarity": "CLS-to-patch similarity (cosine)",
        "patch_locality": "Patch locality (difference of cosines)",
    },
    note="The overall score is the mean of the standardised k-NN, logistic probe and 5-shot accuracies. Raw k-NN uses "
    "the features as they are, so a mere shift of them moves it. The patch features are degrading if CLS-to-patch "
    "similarity rises while patch locality falls. Anchor the Gram loss to a snapshot from before that.",
)
_LOSS = ChartSection(
    "Loss",
    {
        "loss": "Total loss",
        "dino": "DINO loss (nats)",
        "ibot": "iBOT loss (nats)",
        "match_cls": "CLS feature matching (MSE)",
        "match_patches": "Patch feature matching (MSE)",
        "neighbours": "Neighbour loss (nats)",
        "koleo": "KoLeo regulariser",
        "kde": "Kernel density regulariser",
        "sigreg": "SIGReg regulariser",
        "gram": "Gram anchoring loss",
    },
    note="The total loss is the weighted sum of the terms, which are shown before weighting. "
    "Steps run along the bottom. A dashed line marks a restart.",
)
_HEALTH = ChartSection(
    "Health",
    {
        "teacher_entropy_cls": "Teacher entropy, CLS (nats)",
        "teacher_entropy_patch": "Teacher entropy, patches (nats)",
        "target_information_cls": "Target information, CLS (nats)",
        "target_information_patch": "Target information, patches (nats)",
        "prototype_use_cls": "Prototype use, CLS (0 to 1)",
        "prototype_use_patch": "Prototype use, patches (0 to 1)",
        "feature_rank": "Effective feature rank (dimensions)",
        "grad_norm_backbone": "Gradient norm, backbone",
        "grad_norm_cls_head": "Gradient norm, CLS head",
        "grad_norm_patch_head": "Gradient norm, patch head",
        "unreadable": "Unreadable images per log interval",
    },
    note="Target information or prototype use near 0 is a sign of collapse, and so is a feature rank that falls "
    "towards 1. Gradient norms are measured before clipping.",
)
_THROUGHPUT = ChartSection(
    "Throughput",
    {
        "images_per_s": "Speed of all ranks (images/s)",
        "share_of_peak": "Model FLOPs utilisation (0 to 1)",
        "data_wait_s": "Wait for data (seconds per step)",
        "peak_memory_mib": "Peak memory of rank 0 (MiB)",
    },
)
_SCHEDULES = ChartSection(
    "Schedules",
    {
        "lr": "Learning rate",
        "weight_decay": "Weight decay",
        "momentum": "Teacher's EMA momentum",
        "temperature": "Teacher's softmax temperature",
    },
)
_PLUGINS = ChartSection(
    "Plug-ins",
    titles_by_prefix={
        "ext/": "Loss of {}, before weighting",
        "ext_weight/": "Weight of the loss {}",
        "grad_norm_ext_": "Gradient norm, head of {}",
    },
)
_DATA = ChartSection("Data", titles_by_prefix={"passes/": "Passes over {} (epochs)"})

TRAINING_SECTIONS = (_LOSS, _HEALTH, _THROUGHPUT, _SCHEDULES, _PLUGINS, _DATA)  # of `metrics.jsonl`
SECTIONS = (SCORES, *TRAINING_SECTIONS)
