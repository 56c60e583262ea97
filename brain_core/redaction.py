"""The one rule for what is a secret, and so is kept out of every record of a run.

A secret is known by its name, as ``hf_token``, or by its form, as the password in a URL. Once one has been seen, the
process remembers its text, and knows it again under any other name and inside any message.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
from collections.abc import Sequence

from brain_core.logs import logger

#: What a record shows in place of a secret.
WITHHELD = "**withheld**"

# These match a name whose words are in lower case and joined by underscores.
_PASSWORD = r"(password|passwd|passphrase|secret|credential|authorization)s?"
_CREDENTIAL = (
    r"(^|_)(api|access|secret|private|o?auth|bearer|refresh|session|license|signing|encryption|ssh|account|db|smtp"
    r"|bot|hf|hub|aws|github|gitlab|slack|wandb|comet|mlflow|openai)_?(keys?(_id)?|tokens?|pass|pwd|pat)"
)
_SURE = re.compile(rf"({_PASSWORD}|{_CREDENTIAL}|(^|_)pwd?)$")  # Any text under it is a secret.
_LIKELY = re.compile(rf"({_PASSWORD}|{_CREDENTIAL})_|token$|(^|_)pass$")  # Any text but plain words is.
_POSSIBLE = re.compile(r"(^|_)(key|auth|cookie|jwt|sig|signature|webhook|webhook_url)$")  # Random text is.
_NO_SECRET = re.compile(
    r"(^|_)(pad|bos|eos|sos|unk|sep|cls|mask|blank|start|end|stop|special|placeholder|per)_?token$"
    r"|^(num|n|max|min)_|_(file|path|dir|folder)$|^(old)?pwd$"
)

# These match values.
_NO_VALUE = re.compile(r"|~|null|none|true|false|\*\*withheld\*\*", re.IGNORECASE)
_MEASUREMENT = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+|[a-z/%]*)|\w+\(.*")  # As `3.25e-05`, `12.5ms` and `tensor([5])`.
_WORDS = re.compile(r".{,7}|<.*>|\[.*\]|[-+.\de]+|(([A-Z]?[a-z]{1,13}|[A-Z]{1,13})(_|$))+")  # As `<image>`, `eng_Latn`.
_RUN = re.compile(r"[\w+/-]{16,}", re.ASCII)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{32}|[0-9a-f-]{32}")
_BY_FORM = re.compile(r"(?<=Bearer )[\w.~+/-]{16,}=*|\b(hf_|gh[pous]_|sk-)(?=[a-z-]*[A-Z])[A-Za-z0-9-]{30,}")
_URL_LOGIN = re.compile(r":/+(?P<user>[^\s/:@]*)(:(?P<password>(?!\d+/)([^\s/]+|[^\s@]+)))?@")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)=(?=["']?([^\s&;,"']+))""")
_YAML_PAIR = re.compile(r"""(?<![\w.-])([\w.-]+)["']?: +(?=["']?([^\s,}"'!][^\s,}"']*))""")

_secrets: set[str] = set()
_readings: set[tuple[str, object]] = set()


def is_secret(name: str, value: object) -> bool:
    """Whether a setting's value must not be recorded: it holds a secret, or a hparams file got it from the environment.

    Args:
        name: The value's own key. An item of a list goes by the list's key.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return isinstance(value, str | int | float) and ((name, value) in _readings or bool(secrets_in(name, value)))


def secrets_in(name: str, value: object) -> list[str]:
    """The parts of a value that are secret. If its name says so, that is all of it."""
    if type(value) is int:
        words = _words(name)
        return [str(value)] if value >= 1000 and _SURE.search(words) and not _NO_SECRET.search(words) else []
    if not isinstance(value, str):
        return []
    if _is_named_secret(name, value):
        return [value]
    by_form = [value[start:end] for start, end in _secret_spans(value)]
    return by_form + [secret for secret in tuple(_secrets) if _is_distinctive(secret) and secret in value]


def remember(name: str, value: object) -> None:
    """Learn any secret in a setting, so that :func:`redact` knows it in any text."""
    for secret in secrets_in(name, value):
        _secrets.update(secret.splitlines(), [secret])  # A log takes a private key one line at a time.


def remember_environment() -> None:
    """Learn the secrets among the environment's variables."""
    for name, value in os.environ.items():
        remember(name, value)


def withhold(name: str, value: object) -> None:
    """Make :func:`is_secret` true of a setting that was read from the environment, or was made from a secret.

    Messages still show such a value, since it is mostly a folder or a job's number.
    """
    if isinstance(value, str | int | float | os.PathLike):
        _readings.add((name, os.fspath(value) if isinstance(value, os.PathLike) else value))


def quoted(name: str, text: str) -> str:
    """A setting's text, for a message."""
    return WITHHELD if secrets_in(name, text) else repr(text)


def redact(text: str) -> str:
    """Any text, without the secrets that are remembered or that show by their form."""
    text = redact_remembered(text)
    for start, end in reversed(_secret_spans(text)):
        text = text[:start] + WITHHELD + text[end:]
    return text


def redact_remembered(text: str) -> str:
    """Any text, without the secrets that are remembered. One that could be a plain word goes only if it is quoted."""
    for secret in sorted(_secrets, key=len, reverse=True):
        if _is_distinctive(secret):
            for spelling in (secret, repr(secret)[1:-1]):
                text = text.replace(spelling, WITHHELD)
        elif len(secret) > 3:
            text = text.replace(repr(secret), repr(WITHHELD))
    return text


def remember_flag(name: str, value: str) -> None:
    """Learn a flag's whole value, if a part of it is secret."""
    if _is_secret_argument(name, value):
        _secrets.add(value)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line in which each value that holds a secret is withheld whole, so that it can be given again."""
    shown: list[str] = []
    rest = list(arguments)
    while rest:
        flag, equals, value = rest[0].partition("=")
        if equals and flag.startswith("--"):
            prefix = flag + equals
            rest[0] = value
        else:
            prefix = ""
            flag = shown[-1] if shown and re.fullmatch(r"--[^=]+", shown[-1]) and not flag.startswith("--") else ""
        # A value may be several words.
        length = next((count for count in range(min(len(rest), 50), 1, -1) if " ".join(rest[:count]) in _secrets), 1)
        value = " ".join(rest[:length])
        shown.append(prefix + (WITHHELD if _is_secret_argument(flag, value) else value))
        del rest[:length]
    return shown


def _is_secret_argument(flag: str, value: str) -> bool:
    if re.match(r"!(ref|copy) <|!(apply|applyref|new|name):", value):  # The flag's name says nothing about a call.
        flag = ""
    pairs = [(re.sub(r"(\.\d+)+$", "", flag), value), *_YAML_PAIR.findall(value)]
    return (value in _secrets and len(value) > 3) or any(secrets_in(*pair) for pair in pairs)


def _is_named_secret(name: str, value: str) -> bool:
    words = _words(name)
    if _NO_VALUE.fullmatch(value) or (_NO_SECRET.search(words) and (words != "pwd" or os.path.isabs(value))):
        return False
    if _SURE.search(words) or (words == "token" and len(value) >= 8):
        return True
    if _LIKELY.search(words):
        return not _WORDS.fullmatch(value)
    return bool(_POSSIBLE.search(words)) and _looks_random(value)


def _looks_random(text: str) -> bool:
    """A key is long, or changes between small letters, capitals and digits more often than a name such as wav2vec2."""
    for run in _RUN.findall(text):
        kinds = [(each.isdigit(), each.isupper()) for each in run if each.isalnum()]
        if sum(before != after for before, after in itertools.pairwise(kinds)) > len(run) / 3:
            return True
    return bool(_LONG_RUN.search(text))


@functools.lru_cache(maxsize=4096)
def _words(name: object) -> str:
    """``hfToken2`` and ``--hf-token`` are both ``hf_token``."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))).lower()


def _secret_spans(text: str) -> list[tuple[int, int]]:
    """Where the text has a URL's password, a token in a known form, or a secret after ``name=``. In order."""
    assigned = (found for found in _ASSIGNMENT.finditer(text) if not _MEASUREMENT.fullmatch(found[2]))
    spans = [found.span(2) for found in assigned if _is_named_secret(found[1], found[2])]
    spans += [found.span() for found in _BY_FORM.finditer(text)]
    for found in _URL_LOGIN.finditer(text):
        if found["password"]:
            spans.append(found.span("password"))
        elif _looks_random(found["user"]):  # A token may stand for the user, but ssh://git@host has none.
            spans.append(found.span("user"))
    apart: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if apart and start < apart[-1][1]:
            start, earlier_end = apart.pop()
            end = max(end, earlier_end)
        apart.append((start, end))
    return [(start, end) for start, end in apart if text[start:end] != WITHHELD]


def _is_distinctive(secret: str) -> bool:
    """Whether a text that holds it cannot do so by chance, as it could hold ``postgres`` or ``1234``."""
    return len(secret) >= (16 if secret.isalpha() or secret.isdigit() else 6)


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (redacted := redact(message)) != message:
        record.msg = redacted
        record.args = ()
    return True


logger.addFilter(_redact_record)
