"""The first token of a single hit, from one block to the whole context."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import partial

from serving.caches import Kvring
from serving.contender import Contender
from serving.loads import text
from serving.models import BLOCK_TOKENS, Model
from serving.results import Request, Round, Series, Turn
from serving.turns import counting, rounds_within, take_turns


def _lengths(model: Model) -> list[int]:
    return [BLOCK_TOKENS, *(model.context_tokens // divisor for divisor in (8, 4, 2, 1))]


async def _first_token(request: Request, is_from_ssd: bool, contender: Contender) -> Turn:
    ssd = contender.cache if is_from_ssd and isinstance(contender.cache, Kvring) else None
    if ssd:
        ssd.evict()
    await contender.engine.empty_own_cache()
    reply = await contender.engine.complete(request)
    await contender.engine.empty_own_cache()
    if ssd:
        await ssd.await_reads()
    return Turn(reply.first_token_seconds, [reply])


async def sweep(
    contenders: Sequence[Contender], model: Model, rounds: int | None, load: str
) -> list[Series]:
    """`load` is "ram" or "ssd". Each prompt is a stored prefix and one new token."""
    words = random.Random(load)
    stored = text(words, model.context_tokens)

    async def play(tokens: int, number: int) -> Round:
        request = Request(stored[:tokens] + text(words, 1), 1)
        return await take_turns(contenders, partial(_first_token, request, load == "ssd"), number)

    # The first round stores the prompt. The others let a connector meet the tier, untimed.
    for tokens in (model.context_tokens, *_lengths(model)[::2]):
        await play(tokens, 0)
    swept = []
    for tokens in _lengths(model):
        series = Series(load, tokens)
        # A short hit is quicker but noisier, so it gets less time and yet more rounds.
        seconds = model.sweep_seconds * (tokens / model.context_tokens) ** 0.4
        async with counting(contenders, series):
            for number in rounds_within(seconds, rounds):
                if not (turns := await play(tokens, number)):
                    break
                series.rounds.append(turns)
        swept.append(series)
    return swept
