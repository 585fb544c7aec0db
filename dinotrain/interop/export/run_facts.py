"""What a model card says about the run and the evaluation behind a model: scores, the data behind them, and sizes."""

from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dinotrain.config.schema.data import DATASET_PREFIX
from dinotrain.config.schema.training import Config
from dinotrain.data.folders.dinotrain_outputs import RESULTS
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN
from dinotrain.errors import UserError
from dinotrain.report.evaluation import FORMAT, is_results_file
from dinotrain.report.verdict import Verdict, name_start
from dinotrain.runs.folder import RunFolder, enclosing_run
from dinotrain.runs.records import iter_records
from dinotrain.runs.remote import fetch
from dinotrain.runs.verdicts import read_verdicts
from dinotrain.utils.files import read_manifest
from dinotrain.utils.url_secrets import without_secrets
from dinotrain.weights.stored_backbone import StoredBackbone

_LABELLED_SCORES = {
    "score": "the mean of the next three",
    "score_knn": "k-NN on standardised features",
    "score_logistic": "a logistic probe",
    "score_few_shot": "5-shot accuracy",
    "knn": "k-NN on raw features, which a mere shift of them can move",
}
_DATA_CHANGES = ("data.path ", "eval.train ", "eval.val ", "eval.holdout ", "eval.dense ")


class RunFacts(NamedTuple):
    """Plain sentences. Data is named without its parent folders, like the models in the lineage."""

    scores: list[str]
    sizes: list[str]


def read_run_facts(model: Path, stored: StoredBackbone, network: str) -> RunFacts:
    run = enclosing_run(model)
    if run is None:
        return RunFacts([], [])
    try:
        config = run.stored_config()
        scores = _describe_scores(run, config, stored.step) if network == "teacher" else []  # a run scores no other
    except UserError:  # The weights are intact, and are exported all the same.
        return RunFacts(["The records of its run could not be read."], [])
    return RunFacts(scores, _describe_sizes(config, stored))


def read_head_scores(folder: Path) -> list[str]:
    """The scores of the head that the evaluation in `folder` has kept."""
    if not is_results_file(folder / RESULTS):
        return []
    results = read_manifest(folder / RESULTS, FORMAT)
    if not results.get("head"):
        return []
    figures = "; ".join(f"{name}: {value:.4g}" for name, value in results["head"].items())
    train = _public_name(results["data"]["train"])
    if val := results["data"]["val"]:
        return [f"{figures}. Data: {_public_name(val)}, with the head fitted to {train}."]
    return [f"{figures}. Data: held-out images of {train}."]


def _describe_sizes(config: Config, stored: StoredBackbone) -> list[str]:
    source_size = config.other_source_size
    if not source_size:
        return []
    trained_size = config.crops.global_size
    export_size = stored.image_size
    other_size = trained_size if export_size == source_size else source_size
    origin = f"It was trained at {trained_size} px, from weights whose usual size is {source_size} px."
    if stored.step == 0:
        origin = f"It holds the starting weights of a run at {trained_size} px, and their own size is {source_size} px."
    return [
        origin,
        f"This export preprocesses images to {export_size} px; for another size, export again with, for example, "
        f"image_size={other_size}.",
    ]


def _describe_scores(run: RunFolder, config: Config, step: int) -> list[str]:
    _, changes = run.past()
    is_data_known = not any(change.step >= step and change.what.startswith(_DATA_CHANGES) for change in changes)

    def data_behind(score: str) -> str:
        return _data_behind(score, config) if is_data_known else "data that the run has since replaced"

    lines = []
    if step == 0:
        lines.append(f"These are {name_start(config)} of the run, and no step of it has changed them.")
    fetch([run.verdicts])
    if record := read_verdicts(run).get(step):
        for stored in record.verdicts:
            verdict = Verdict.from_json(stored)
            lines.append(f"Verdict {verdict.describe(name_start(config))}. Data: {data_behind('score')}.")
    figures_by_data = defaultdict(list)
    for name, value in _recorded_scores(run, step).items():
        meaning = f" ({_LABELLED_SCORES[name]})" if name in _LABELLED_SCORES else ""
        figures_by_data[data_behind(name)].append(f"{name}: {value:.2f}{meaning}")
    return lines + [f"{'; '.join(figures)}. Data: {data}." for data, figures in figures_by_data.items()]


def _recorded_scores(run: RunFolder, step: int) -> dict[str, float]:
    fetch([run.scores])
    scores: dict[str, float] = {}
    for record in iter_records(run.scores):
        if record["step"] == step:
            scores |= {name: value for name, value in record.items() if isinstance(value, int | float)}
    scores.pop("step", None)
    return scores


def _data_behind(score: str, config: Config) -> str:
    settings = config.eval
    if score == "dense_miou":
        return f"a held-out part of {_public_name(settings.dense)}"
    if score not in _LABELLED_SCORES:
        return f"a sample of the training images, {_public_name(config.data.path)}"
    bank = settings.train or config.data.path
    val = settings.val or (SAMPLE_TEST if bank == SAMPLE_TRAIN else None)
    if val:
        return f"{_public_name(val)}, with classifiers fitted to {_public_name(bank)}"
    text = (
        f"a held-out {100 * settings.holdout:g}% of {_public_name(bank)} (at most {settings.max_val:,} images), "
        "with classifiers fitted to other images of it"
    )
    if bank == config.data.path:
        text += "; the run trained on both parts"
    return text


def _public_name(path: str | None) -> str:
    name = without_secrets(path or "")
    if name.startswith(DATASET_PREFIX):  # Its argument may be a path.
        name = DATASET_PREFIX + name.split(":")[1]
    return f'"{PurePosixPath(name).name}"'
