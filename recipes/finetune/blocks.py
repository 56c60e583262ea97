"""Text as blocks of tokens, split so that the held-out parts are unseen."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORED = -100  # The label that transformers leaves out of the loss.
LEAST_TOKENS = 20  # A tenth of these is one token and the next to predict.
Block = dict[str, Tensor]


def read_text(text_file: str | None, encoding: str) -> str:
    """The file's text, or else the English text that ships with Python."""
    if text_file is None:
        return pythons_text()
    advice = "Save it as UTF-8 text, or name its encoding, as in --encoding utf-16 or --encoding cp1252."
    try:
        text = Path(str(text_file)).read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{text_file} cannot be read as {encoding} ({error}). {advice}") from None
    if "\0" in text:
        raise ValueError(f"{text_file} has NUL characters, as UTF-16 and binary files do. {advice}")
    if not text.strip():
        raise ValueError(f"{text_file} is empty. Name a file with text in it.")
    return text


def pythons_text() -> str:
    """The topics of Python's help, with each paragraph once: they quote each other at length."""
    first_copies: dict[str, str] = {}
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.values())):
        first_copies.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(first_copies.values())


def split(tokens: list[int], context: int, held_out: int) -> tuple[list[Block], list[Block], list[Block]]:
    """Blocks to train, validate and test on. The last two have ``held_out`` tokens each, or a tenth if that is less."""
    if min(context, held_out) < 2:
        raise ValueError(f"--context ({context}) and --held_out_tokens ({held_out}) must each be 2 or more.")
    if len(tokens) < LEAST_TOKENS:
        raise ValueError(f"the text is too short: it has {len(tokens)} tokens. Give one of {LEAST_TOKENS} or more.")
    part = min(held_out, len(tokens) // 10)
    train, valid, test = tokens[: -2 * part], tokens[-2 * part : -part], tokens[-part:]
    return cut(train, context), cut(valid, context), cut(test, context)


def cut(tokens: list[int], context: int) -> list[Block]:
    """Blocks of ``context`` tokens. The last is padded, or left out if it has one token and so nothing to predict."""
    return [padded(piece, context) for piece in torch.tensor(tokens).split(context) if len(piece) > 1]


def padded(tokens: Tensor, context: int) -> Block:
    """Padding comes last, where a causal model's real tokens cannot see it, so it needs no attention mask."""
    missing = (0, context - len(tokens))
    return {"input_ids": pad(tokens, missing, value=int(tokens[-1])), "labels": pad(tokens, missing, value=IGNORED)}
