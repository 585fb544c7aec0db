"""Takes passwords and tokens off the URLs in arguments and settings, before anything can print or store them.

`utils/url_secrets.py` keeps the secrets for the requests that need them.
"""

import re
from collections.abc import Sequence

from dinotrain.config.fields import assign, format_value, is_within, leaves
from dinotrain.errors import UserError
from dinotrain.utils.url_secrets import holds_credential, take_secret

# These values go to a plug-in, a shell or SLURM, which need the whole URL. A secret in them is refused instead.
_PASSED_ON = re.compile(r"\+*(students\.[^.=]+\.)?(ext[.=]|cluster=|cluster\.(?!data=))")
_QUOTED_URL = re.compile(r"""(['"])([\w:+.-]+://.*?)\1""")
_URL_IN_BRACKETS = re.compile(r"[\w+.-]+://[^\s,\]}]*")
# A bare URL lasts to the end of the argument, or to the next URL of a sweep.
_BARE_URL = re.compile(r"(?<![\w:+.-])[\w:+.-]+://.*?(?=,[\w:+.-]+://|\Z)", re.DOTALL)


def strip_url_secrets(arguments: Sequence[str]) -> list[str]:
    return [_strip_secrets(argument) for argument in arguments]


def take_secrets(settings: object) -> None:
    """Does the same in place, for the URLs that came from a recipe, a profile, the environment or a Python caller."""
    for key, value, info in leaves(settings):
        if info.takes_url and isinstance(value, str) and key != "cluster.container":
            assign(settings, key, take_secret(value))


def refuse_credentials(settings: object, section: str) -> None:
    """Refuses secrets in a section whose values are passed on unchanged, and so would be stored with them."""
    for key, value, _ in leaves(settings):
        if is_within(key, section):
            _refuse_credential(key, format_value(value))


def _strip_secrets(argument: str) -> str:
    key, _, value = argument.partition("=")
    if _PASSED_ON.match(argument):
        _refuse_credential(key, argument)
        return argument
    if _QUOTED_URL.search(argument):
        return _QUOTED_URL.sub(lambda match: match[1] + take_secret(match[2]) + match[1], argument)
    pattern = _URL_IN_BRACKETS if value.startswith(("[", "{")) else _BARE_URL
    return pattern.sub(lambda match: take_secret(match[0]), argument)


def _refuse_credential(key: str, value: str) -> None:
    if holds_credential(value):
        raise UserError(
            f"{key} holds a URL's password or token, which would be stored with the settings; "
            "export it as an environment variable in your shell, which the job inherits"
        )
