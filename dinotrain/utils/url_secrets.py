"""Keeps a URL's password and query string apart from the URL, so that they are never stored or shown.

They are taken off where a URL comes in, and wait in an environment variable. Workers and launched jobs inherit that,
and only a request to the server gets them back.
"""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from dinotrain.errors import UserError

VARIABLE = "DINOTRAIN_URL_SECRETS"  # whole URLs, one on each line
HOW_TO_GIVE = f"A URL's password or token is never stored, so give the whole URL again, or put it in {VARIABLE}"

_SCHEME = r"[\w:+.-]+://"
# The second form is a password with a bare `/` or `?`, which a port cannot be mistaken for.
_USERINFO = r"(?:[^/?]*|[^/?:@\[]*:(?![0-9]*(?:[/?]|$))[^@]*)@"
_URL = re.compile(rf"({_SCHEME})({_USERINFO})?(.*)", re.DOTALL)
_NAMED_QUERY = re.compile(r"\?[\w%~&.-]+=")
_PATTERN_ENDS = (".tar", "*", "}")  # before these, a `?` is a wildcard
_FROM_THE_SHARDS_ON = re.compile(r"(?<![:/])/[^/]*(?:[*?\[{]|\.tar$).*")
# It ends where the next one of a list begins, after a comma or WebDataset's `::`.
_URL_IN_TEXT = re.compile(r"""\b(?:https?|ftps?|s3|gs):/{1,2}(?:(?!(?:,|::)\w+://)[^\s'"<>])+""", re.IGNORECASE)
_CREDENTIAL = re.compile(r"://[^/\s]*:[^/\s]*@(?!sha256:)|://\S*[?&][\w-]*(token|sig|signature|key|password)=", re.I)


class Secret(NamedTuple):
    userinfo: str = ""  # with its `@`
    query: str = ""  # with its `?`

    def added_to(self, url: str) -> str:
        if not (self.userinfo or self.query):
            return url
        scheme, _, rest = url.partition("://")
        parts = self.userinfo.removesuffix("@").split(":", 1)
        userinfo = ":".join(quote(unquote(part), safe="") for part in parts) + "@" if self.userinfo else ""
        return f"{scheme}://{userinfo}{rest}{self.query}"

    def __repr__(self) -> str:
        return "Secret(...)"


def split_secret(path: str) -> tuple[str, Secret]:
    """A path that is no URL has none."""
    match = _URL.fullmatch(path)
    if not match:
        return path, Secret()
    scheme, userinfo, rest = match.groups("")
    if named := _NAMED_QUERY.search(rest):
        end = named.start()
    elif "?" in rest and scheme.startswith("http") and not rest.lower().endswith(_PATTERN_ENDS):
        end = rest.rindex("?")
    else:
        end = len(rest)
    return scheme + rest[:end], Secret(userinfo, rest[end:])


def take_secret(path: str, was_stored: bool = False) -> str:
    """Returns the path without its secret. One that an older release `was_stored` with yields to any other."""
    plain, secret = split_secret(path)
    if plain == path:
        return path
    if plain.startswith(("s3://", "gs://")):
        raise UserError(f"{plain} takes its keys from the environment, such as AWS_ACCESS_KEY_ID, and not from the URL")
    if not (was_stored and secret_of(plain) != Secret()):
        others = [url for url in _known_urls() if split_secret(url)[0] != plain]
        os.environ[VARIABLE] = "\n".join([*others, secret.added_to(plain)])
    return plain


def secret_of(url: str) -> Secret:
    """That of the URL itself, or else of the nearest folder above it. That of some shards serves for their folder."""
    secrets = {}
    for known in _known_urls():
        plain, secret = split_secret(known)
        for scope in (plain.rstrip("/"), _FROM_THE_SHARDS_ON.sub("", plain).rstrip("/")):
            if f"{url}/".startswith(f"{scope}/"):
                secrets[scope] = secret
    return secrets[max(secrets, key=len)] if secrets else Secret()


def without_secrets(text: str) -> str:
    """For text that others wrote: a library's error, a line of a user's file, or what an older release stored."""

    def plain(match: re.Match[str]) -> str:
        url = match[0].rstrip(".,:;)")
        scheme, _, rest = url.partition(":")
        return split_secret(f"{scheme}://{rest.lstrip('/')}")[0] + match[0][len(url) :]

    return _URL_IN_TEXT.sub(plain, text)


def holds_credential(text: str) -> bool:
    """For a value that must stay whole, and in which a user's name or a query may be harmless."""
    return _CREDENTIAL.search(text) is not None


def _known_urls() -> list[str]:
    return os.environ.get(VARIABLE, "").splitlines()
