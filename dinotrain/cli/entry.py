"""The entry points: they parse the command line, run the command, and turn errors into exit statuses."""

import sys
from collections.abc import Sequence

from dinotrain.cli.parser import parse_arguments
from dinotrain.cli.prepare import prepare_job
from dinotrain.config.urls import strip_url_secrets
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.runs.remote import with_urls
from dinotrain.utils.host import raise_open_file_limit
from dinotrain.utils.signals import RESUMABLE
from dinotrain.utils.terminal import forgiving_output

_FAILED = 2
_INTERRUPTED = 130  # 128 + SIGINT


@forgiving_output()
def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. An error that the user can fix is printed as one line."""
    try:
        return run_command(arguments)
    except (UserError, OSError) as error:
        print(f"dinotrain: {with_urls(str(error))}", file=sys.stderr)
        return _FAILED
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print("dinotrain: out of memory; try smaller sizes", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        name = (arguments or sys.argv[1:])[0]
        advice = "; run the same command again to resume" if name in RESUMABLE else ""
        print(f"dinotrain: interrupted{advice}", file=sys.stderr)
        return _INTERRUPTED


def run_command(arguments: Sequence[str] | None) -> int:
    """Like `main`, but leaves errors to the caller."""
    raise_open_file_limit()
    if arguments is None:
        arguments = sys.argv[1:]
    invocation = parse_arguments(strip_url_secrets(arguments))
    if invocation.lists_settings:
        from dinotrain.cli.listing import list_settings

        list_settings(invocation)
        return 0
    if invocation.multirun:
        from dinotrain.cli.multirun import run_sweep

        return run_sweep(invocation)
    return prepare_job(invocation).run()
