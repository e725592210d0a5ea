"""The warm-up, and the loads that measure throughput: chats, agents and misses."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from functools import partial

from serving import trace
from serving.contender import Contender
from serving.models import CONCURRENCY, MAX_ANSWER_TOKENS, VOCABULARY, Model
from serving.results import KVRING, Request, Series, Turn
from serving.turns import counting, rounds_within, take_turns

_MAX_WARM_UP_SECONDS = 90
_MAX_SAVING_SECONDS = 120
_SAVE_SECONDS = 0.1  # for the last request's saves, before the engine is paused
_CHATS, _CHAT_MESSAGES = 6, 8
_AGENT_REQUESTS = 8  # a round
_MISSES_SECONDS = 90
_MISSES_PEER_PERIOD = 5  # odd, so that the peers' rounds rotate too


def text(words: random.Random, tokens: int) -> list[int]:
    return words.choices(VOCABULARY, k=tokens)


async def warm_up(contenders: Sequence[Contender], model: Model, seed: str = "warm-up") -> None:
    """Prompts of three lengths, each sent twice, and then more until a repeat hits."""

    async def work(contender: Contender) -> None:
        words, engine = random.Random(seed), contender.engine

        async def repeat_hits(tokens: int) -> bool:
            request = Request(text(words, tokens + 1), 2)
            for _ in range(2):
                reply = await engine.complete(request)
                await engine.empty_own_cache()
            return reply.cached_tokens > 0 or not contender.cache.can_hit

        for divisor in (1, 8):
            await repeat_hits(model.context_tokens // divisor)
        deadline = time.monotonic() + _MAX_WARM_UP_SECONDS
        while not await repeat_hits(model.context_tokens // 2):
            if time.monotonic() > deadline:
                raise RuntimeError(f"no repeated prompt hit within {_MAX_WARM_UP_SECONDS} s")

    await take_turns(contenders, work)


async def _serve(requests: Sequence[Request], contender: Contender) -> Turn:
    start = time.perf_counter()
    replies = await contender.engine.complete_all(requests)
    turn = Turn(time.perf_counter() - start, replies)
    await asyncio.sleep(_SAVE_SECONDS)
    return turn


async def _serve_and_save(requests: Sequence[Request], contender: Contender) -> Turn:
    """So short a turn must pay for the saves that outlast its replies."""
    start = time.perf_counter()
    replies = await contender.engine.complete_all(requests)
    await contender.engine.empty_own_cache()
    end = time.perf_counter()
    while contender.cache.is_saving():
        end = time.perf_counter()
        if end > start + _MAX_SAVING_SECONDS:
            raise RuntimeError(f"the saves had not ended after {_MAX_SAVING_SECONDS} s")
    return Turn(end - start, replies)


async def chats(contenders: Sequence[Contender], model: Model, rounds: int | None) -> Series:
    """A round is the next message of every chat. Each opens with half the context."""
    series, words = Series("chat"), random.Random("chat")
    opening_tokens = model.context_tokens // 2
    message_tokens = opening_tokens // _CHAT_MESSAGES - MAX_ANSWER_TOKENS
    async with counting(contenders, series):
        for number in range(rounds or model.chat_rounds):
            if number % _CHAT_MESSAGES == 0:
                histories = [text(words, opening_tokens) for _ in range(_CHATS)]
            words.shuffle(histories)
            for history in histories:
                history.extend(text(words, words.randint(message_tokens // 2, message_tokens)))
            requests = [Request(list(history), MAX_ANSWER_TOKENS) for history in histories]
            turns = await take_turns(contenders, partial(_serve, requests), number)
            series.rounds.append(turns)
            # One contender's answers go on for all, so that their prompts stay equal.
            for turn in itertools.islice(turns.values(), 1):
                for history, reply in zip(histories, turn.replies, strict=True):
                    history.extend(reply.tokens)
    return series


async def agents(
    contenders: Sequence[Contender], model: Model, rounds: int | None, entries: list[trace.Entry]
) -> Series:
    series, scaled = Series("agent"), trace.scale(entries, model.context_tokens)
    async with counting(contenders, series):
        for number in range(rounds or model.agent_rounds):
            if requests := list(itertools.islice(scaled, _AGENT_REQUESTS)):
                series.rounds.append(
                    await take_turns(contenders, partial(_serve, requests), number)
                )
    return series


async def misses(contenders: Sequence[Contender], model: Model, rounds: int | None) -> Series:
    """The peers sit out most rounds, which leaves more for kvring and its baselines."""
    series, words = Series("misses"), random.Random("misses")
    ours = [each for each in contenders if each.name == KVRING or not each.cache.can_hit]
    prompt_tokens = model.context_tokens // 8 + 1
    async with counting(contenders, series):
        for number in rounds_within(_MISSES_SECONDS, rounds):
            requests = [Request(text(words, prompt_tokens), 4) for _ in range(CONCURRENCY)]
            playing = ours if ours and number % _MISSES_PEER_PERIOD else contenders
            if not (turns := await take_turns(playing, partial(_serve_and_save, requests), number)):
                break
            series.rounds.append(turns)
    return series
