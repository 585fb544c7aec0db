"""The commands that use a trained model: `embed`, `eval`, `predict`, `search`, `visualize` and `export`."""

from dinotrain.cli.invocation import Invocation
from dinotrain.config.schema.inference import EmbedSettings, EvalSettings, PictureSettings, PredictSettings
from dinotrain.config.schema.search import SearchSettings
from dinotrain.config.schema.tools import ExportSettings


def run_embed(settings: EmbedSettings, invocation: Invocation) -> None:
    from dinotrain.inference.embed import embed

    embed(settings)


def run_eval(settings: EvalSettings, invocation: Invocation) -> None:
    from dinotrain.eval.evaluate import evaluate

    evaluate(settings)


def run_predict(settings: PredictSettings, invocation: Invocation) -> None:
    from dinotrain.inference.predictions.command import predict

    predict(settings)


def run_search(settings: SearchSettings, invocation: Invocation) -> None:
    from dinotrain.similarity_search.command import search

    search(settings)


def run_visualize(settings: PictureSettings, invocation: Invocation) -> None:
    from dinotrain.report.pictures.command import visualize

    visualize(settings)


def run_export(settings: ExportSettings, invocation: Invocation) -> None:
    from dinotrain.interop.export.command import export

    print(*export(settings), sep="\n")
