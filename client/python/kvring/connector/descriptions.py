"""What a router must be told of a block: its tokens, and the engine's own hashes.

A description is MessagePack. With `store_tokens` it is stored as the block's annex, so later
releases read it too: add fields only at the end.
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

_MAX_ANNEX_BYTES = 16384
_TOKEN = "I"  # 32 bits, in the host's byte order like the rest of the pool


class Description(NamedTuple):
    hash: bytes
    parent_hash: bytes | None
    tokens: bytes
    common: Any = None  # whatever else the engine's events say of all blocks of a request
    own: Any = None  # and of this one

    @classmethod
    def decode(cls, content: bytes) -> Description | None:
        """None for an annex that somebody else has made."""
        try:
            fields = msgspec.msgpack.decode(content, type=list)
            found = msgspec.convert(fields[: len(cls._fields)], cls)
        except msgspec.MsgspecError:
            return None
        return found if len(found.tokens) % array.array(_TOKEN).itemsize == 0 else None


def token_ids(descriptions: Sequence[Description]) -> list[int]:
    return array.array(_TOKEN, b"".join(one.tokens for one in descriptions)).tolist()


class Passage(NamedTuple):
    """Consecutive blocks of one request. It is cheap to make and to send to a worker."""

    hashes: Sequence[bytes]
    parent_hash: bytes | None
    tokens: bytes
    common: Any = None
    own: Sequence[Any] = ()  # it may end early

    @staticmethod
    def pack(tokens: Sequence[int]) -> bytes:
        return array.array(_TOKEN, tokens).tobytes()

    def descriptions(self) -> list[bytes]:
        size, encode = len(self.tokens) // len(self.hashes), msgspec.msgpack.Encoder().encode
        parents = [self.parent_hash, *self.hashes]
        own = [*self.own, *[None] * (len(self.hashes) - len(self.own))]
        return [
            encode(
                (value, parents[at], self.tokens[at * size : (at + 1) * size], self.common, own[at])
            )
            for at, value in enumerate(self.hashes)
        ]

    def annexes(self, span: int = 1) -> list[bytes | None]:
        """For a save whose blocks cover `span` keys each."""
        annexes: list[bytes | None] = [None] * (span * len(self.hashes))
        fitting = [one if len(one) <= _MAX_ANNEX_BYTES else None for one in self.descriptions()]
        annexes[span - 1 :: span] = fitting
        return annexes
