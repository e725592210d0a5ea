"""A slice of a trace, scaled down to a short context with its shared prefixes intact."""

from __future__ import annotations

import json
import lzma
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from serving.models import MAX_ANSWER_TOKENS, VOCABULARY
from serving.results import Request

_ID_TOKENS = 512
_MAX_IDS = 256  # 131,072 tokens, which become the model's whole context
_MIN_ANSWER_TOKENS = 2
_CONVERSATIONS = 8


class Entry(NamedTuple):
    ids: list[int]  # one for each whole 512 tokens; equal ids mean an equal prefix
    answer_tokens: int


def read(path: Path) -> list[Entry]:
    entries = []
    with lzma.open(path) if path.suffix == ".xz" else path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
                ids = [int(each) for each in fields["hash_ids"]]
                whole_ids = fields["input_length"] // _ID_TOKENS
                entries.append(Entry(ids[:whole_ids], int(fields["output_length"])))
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(
                    f"line {number} needs input_length, output_length and hash_ids: {error!r}"
                ) from None
    return entries


def scale(entries: Iterable[Entry], context_tokens: int) -> Iterator[Request]:
    """The requests of the first few conversations, in order, less those that are too long.

    A conversation is known by its first id. A small machine cannot serve all of them, and the first
    requests of the whole trace would be nearly all openings.
    """
    id_tokens = context_tokens // _MAX_IDS
    conversations: set[int] = set()
    for ids, answer_tokens in entries:
        if not 0 < len(ids) <= _MAX_IDS:
            continue
        if len(conversations) < _CONVERSATIONS:
            conversations.add(ids[0])
        if ids[0] in conversations:
            words = (random.Random(each).choices(VOCABULARY, k=id_tokens) for each in ids)
            answer = max(_MIN_ANSWER_TOKENS, answer_tokens * id_tokens // _ID_TOKENS)
            prompt = [token for word in words for token in word]
            yield Request(prompt, min(answer, MAX_ANSWER_TOKENS), ids[0])
