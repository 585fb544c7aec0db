"""The commands that act on run folders: `status`, `stop`, `report` and `import`."""

import re
from pathlib import Path

from dinotrain.cli.invocation import Invocation
from dinotrain.config.overrides import unquoted
from dinotrain.config.paths import check_path
from dinotrain.config.schema.inference import ReportSettings
from dinotrain.config.schema.tools import ImportSettings, NoSettings
from dinotrain.errors import UserError


def run_status(settings: NoSettings, invocation: Invocation) -> None:
    from dinotrain.launch.status import status

    print("\n\n".join(status(run) for run in _run_folders(invocation)))


def run_stop(settings: NoSettings, invocation: Invocation) -> None:
    from dinotrain.launch.stop import stop

    for run in _run_folders(invocation):
        for line in stop(run):
            print(line, flush=True)


def run_report(settings: ReportSettings, invocation: Invocation) -> None:
    from dinotrain.report.command import write_report

    page = write_report(_run_folders(invocation), settings.out)
    print(f"wrote {page}")


def run_import(settings: ImportSettings, invocation: Invocation) -> None:
    from dinotrain.interop.official.import_command import import_official

    sources = [argument for argument in invocation.arguments if _is_path(argument)]
    if len(sources) != 1:
        raise UserError(
            "name one output folder, checkpoint or YAML, as in: dinotrain import official out=runs/a gpus=8"
        )
    source = unquoted(sources[0])
    check_path("", source)
    overrides = [argument for argument in invocation.arguments if argument not in sources]
    print(*import_official(source, settings, overrides), sep="\n")


def _is_path(argument: str) -> bool:
    looks_like_an_option = re.match(r"--|\+*[\w.]+=", argument)
    return not looks_like_an_option or Path(argument).exists()


def _run_folders(invocation: Invocation) -> list[str]:
    """A folder may also be written as for other commands, after `run=`, `run.dir=` or `model=`."""
    name = invocation.name
    if not invocation.arguments:
        raise UserError(f"name one or more run folders, as in: dinotrain {name} runs/demo")
    runs = [unquoted(re.sub(r"^(run|run\.dir|model)=", "", argument)) for argument in invocation.arguments]
    for run in runs:
        check_path("the run folder ", run, takes_url=True)
        if re.match(r"[\w.]+=", run) and not Path(run).exists():
            raise UserError(f"{run} is neither a run folder nor a setting of {name}; --settings lists those")
    return runs
