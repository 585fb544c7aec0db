"""Keeps a URL's password and query string apart from the URL, so that they are never stored or shown.

The secret is removed where a URL enters the program, and is kept in an environment variable, which workers and
launched jobs inherit. It is added back only to requests to the server.
"""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from dinotrain.errors import UserError

VARIABLE = "DINOTRAIN_URL_SECRETS"  # whole URLs, one on each line
HOW_TO_GIVE = f"A URL's password or token is never stored, so give the whole URL again, or put it in {VARIABLE}"

_SCHEME = r"[\w:+.-]+://"
# `user:password@`. The second alternative allows an unescaped `/` or `?` in the password, but does not match a port.
_USERINFO = r"(?:[^/?]*|[^/?:@\[]*:(?![0-9]*(?:[/?]|$))[^@]*)@"
_URL = re.compile(rf"({_SCHEME})({_USERINFO})?(.*)", re.DOTALL)
_NAMED_QUERY = re.compile(r"\?[\w%~&.-]+=")
_PATTERN_ENDS = (".tar", "*", "}")  # in a URL with such an ending, a `?` is a wildcard
# The end of a URL that names shards: from the first part with a wildcard or with the suffix `.tar`.
_SHARD_PATTERN = re.compile(r"(?<![:/])/[^/]*(?:[*?\[{]|\.tar$).*")
# In a list of URLs, each ends at the comma or at WebDataset's `::` before the next.
_URL_IN_TEXT = re.compile(r"""\b(?:https?|ftps?|s3|gs):/{1,2}(?:(?!(?:,|::)\w+://)[^\s'"<>])+""", re.IGNORECASE)
_CREDENTIAL = re.compile(r"://[^/\s]*:[^/\s]*@(?!sha256:)|://\S*[?&][\w-]*(token|sig|signature|key|password)=", re.I)


class Secret(NamedTuple):
    """The parts of a URL that may hold a password or a token."""

    userinfo: str = ""  # with its `@`
    query: str = ""  # with its `?`

    def added_to(self, url: str) -> str:
        if not (self.userinfo or self.query):
            return url
        scheme, _, rest = url.partition("://")
        return f"{scheme}://{self._escaped_userinfo()}{rest}{self.query}"

    def _escaped_userinfo(self) -> str:
        if not self.userinfo:
            return ""
        name_and_password = self.userinfo.removesuffix("@").split(":", 1)
        # Unquoting first keeps what the user has already escaped from being escaped twice.
        return ":".join(quote(unquote(part), safe="") for part in name_and_password) + "@"

    def __repr__(self) -> str:
        return "Secret(...)"


def split_secret(path: str) -> tuple[str, Secret]:
    """Returns the URL without its secret, and the secret. A local path has an empty secret."""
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
    """Moves a URL's secret to the environment variable, and returns the URL without it.

    `was_stored` marks a URL that an older release stored with its secret. That secret may be out of date, so it is used
    only if no other is known.
    """
    plain, secret = split_secret(path)
    if plain == path:
        return path
    if plain.startswith(("s3://", "gs://")):
        raise UserError(f"{plain} takes its keys from the environment, such as AWS_ACCESS_KEY_ID, and not from the URL")
    if was_stored and secret_of(plain) != Secret():
        return plain
    others = [url for url in _known_urls() if split_secret(url)[0] != plain]
    os.environ[VARIABLE] = "\n".join([*others, secret.added_to(plain)])
    return plain


def secret_of(url: str) -> Secret:
    """The secret of this URL or of the nearest folder above it. The secret of a shard pattern covers its folder."""
    secrets = {}
    for known in _known_urls():
        plain, secret = split_secret(known)
        for scope in (plain.rstrip("/"), _SHARD_PATTERN.sub("", plain).rstrip("/")):
            if f"{url}/".startswith(f"{scope}/"):
                secrets[scope] = secret
    if not secrets:
        return Secret()
    nearest_scope = max(secrets, key=len)
    return secrets[nearest_scope]


def without_secrets(text: str) -> str:
    """Removes the secret from each URL in a text, such as a library's error message or an older release's log."""

    def remove_secret(match: re.Match[str]) -> str:
        url = match[0].rstrip(".,:;)")
        punctuation = match[0].removeprefix(url)
        scheme, _, rest = url.partition(":")
        plain, _ = split_secret(f"{scheme}://{rest.lstrip('/')}")  # pathlib may have turned `//` into `/`
        return plain + punctuation

    return _URL_IN_TEXT.sub(remove_secret, text)


def holds_credential(text: str) -> bool:
    """Whether a text has a URL with a password or a token. A bare user name or an ordinary query does not count."""
    return _CREDENTIAL.search(text) is not None


def _known_urls() -> list[str]:
    return os.environ.get(VARIABLE, "").splitlines()
