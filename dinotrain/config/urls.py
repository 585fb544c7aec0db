"""Takes passwords and tokens off the URLs among a command's words and settings, before anything can repeat them."""

import re
from collections.abc import Sequence

from dinotrain.config.fields import as_typed, assign, leaves
from dinotrain.errors import UserError
from dinotrain.utils.url_secrets import holds_credential, take_secret

# To a plug-in, a shell or SLURM, which need them whole.
_PASSED_ON = re.compile(r"\+*(students\.[^.=]+\.)?(ext[.=]|cluster=|cluster\.(?!data=))")
_QUOTED_URL = re.compile(r"""(['"])([\w:+.-]+://.*?)\1""")
_URL_IN_BRACKETS = re.compile(r"[\w+.-]+://[^\s,\]}]*")
_URL_TO_THE_END = re.compile(r"(?<![\w:+.-])[\w:+.-]+://.*?(?=,[\w:+.-]+://|\Z)", re.DOTALL)  # or to a sweep's next


def words_without_secrets(words: Sequence[str]) -> list[str]:
    return [_word_without_secrets(word) for word in words]


def take_secrets(settings: object) -> None:
    """For the paths that no word gave: those of a recipe, a profile, the environment or a Python caller."""
    for key, value, rule in leaves(settings):
        if rule.takes_url and isinstance(value, str) and key != "cluster.container":
            assign(settings, key, take_secret(value))


def refuse_credentials(settings: object, section: str) -> None:
    """For the settings that are passed on as they are, and would be written down with the secret."""
    for key, value, _ in leaves(settings):
        if key.partition(".")[0] == section:
            _refuse_credential(key, as_typed(value))


def _word_without_secrets(word: str) -> str:
    if _PASSED_ON.match(word):
        _refuse_credential(word.partition("=")[0], word)
        return word
    if _QUOTED_URL.search(word):
        return _QUOTED_URL.sub(lambda url: url[1] + take_secret(url[2]) + url[1], word)
    if word.partition("=")[2].startswith(("[", "{")):
        return _URL_IN_BRACKETS.sub(lambda url: take_secret(url[0]), word)
    return _URL_TO_THE_END.sub(lambda url: take_secret(url[0]), word)


def _refuse_credential(key: str, value: str) -> None:
    if holds_credential(value):
        raise UserError(
            f"{key} holds a URL's password or token, which would be stored with the settings; "
            "export it as an environment variable in your shell, which the job inherits"
        )
