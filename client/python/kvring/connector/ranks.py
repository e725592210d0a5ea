"""What the ranks of an engine tell each other as it starts."""

from __future__ import annotations

import itertools
import json
from datetime import timedelta
from typing import Any

import torch

MEET_WITHIN = timedelta(minutes=2)

_meetings = itertools.count()


class SilentRankError(Exception):
    def __init__(self) -> None:
        super().__init__("a rank did not answer; give all the same connector settings")


def gather(own: Any, rank: int, ranks: int, timeout: timedelta = MEET_WITHIN) -> list[Any]:
    """Each rank's JSON data. Every process of torch's world calls it equally often.

    It goes through torch's store, which unlike a collective can give up on a rank and go on.
    """
    if ranks == 1:
        return [own]
    store = torch.distributed.group.WORLD.get_group_store()
    meeting = next(_meetings)
    keys = [f"kvring/{meeting}/{other}" for other in range(ranks)]
    store.set(keys[rank], json.dumps(own))
    try:
        store.wait(keys, timeout)
    except RuntimeError:
        raise SilentRankError from None
    return [json.loads(store.get(key)) for key in keys]
