"""Where an engine's ranks run, and which shards of its host's sidecar a rank holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvring.connector.ranks import SilentRankError, gather
from kvring.vllm.weights import place_in_world


def _boot_id() -> str:
    """Equal in all containers of one host."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else ""


def _nodes(parallel: Any) -> int:
    return int(getattr(parallel, "nnodes_within_dp", 1))


def this_host(parallel: Any) -> str:
    """Nodes are taken at their word, so two on one machine may have a sidecar each, or share it."""
    if _nodes(parallel) > 1:
        return f"node {parallel.node_rank_within_dp}"
    return f"the host with boot id {_boot_id()}"


def instance_suffix(parallel: Any) -> str:
    return f"-node{parallel.node_rank_within_dp}" if _nodes(parallel) > 1 else ""


def may_span_hosts(parallel: Any) -> bool:
    """Ray says nowhere in the configuration where it puts the workers."""
    is_ray = parallel.distributed_executor_backend == "ray"
    return _nodes(parallel) > 1 or (is_ray and parallel.world_size > 1)


def ranks_on_this_host(config: Any) -> list[int]:
    """On every rank at once. Where that fails it gives all, which the scheduler checks."""
    parallel = config.parallel_config
    ranks = range(parallel.world_size)
    if _nodes(parallel) > 1:
        each = parallel.world_size // _nodes(parallel)
        return [rank for rank in ranks if rank // each == parallel.node_rank_within_dp]
    place, places = place_in_world(config)
    if may_span_hosts(parallel) and places >= parallel.world_size:
        with contextlib.suppress(SilentRankError):
            hosts = gather(this_host(parallel), place, places)
            first = place - place % parallel.world_size
            return [rank for rank in ranks if hosts[first + rank] == hosts[place]]
    return list(ranks)


@dataclass(frozen=True)
class Placement:
    rank: int
    host: str
    host_ranks: list[int]
    own_shards: Sequence[int]  # as the whole engine numbers them
    host_shards: list[int]
    all_shards: int
    equals: list[int]  # the ranks of this host that hold the same bytes, this one among them

    @classmethod
    def of(
        cls, parallel: Any, host_ranks: list[int], shards_of: Callable[[int], Sequence[int]]
    ) -> Placement:
        rank = parallel.rank % parallel.world_size
        return cls(
            rank,
            this_host(parallel),
            host_ranks,
            own_shards=shards_of(rank),
            host_shards=sorted({shard for other in host_ranks for shard in shards_of(other)}),
            all_shards=shards_of(parallel.world_size - 1)[-1] + 1,
            equals=[other for other in host_ranks if shards_of(other) == shards_of(rank)],
        )

    def factors(self) -> dict[str, str]:
        """A host that holds a part of each block shares only with hosts that hold the same part."""
        if len(self.host_shards) == self.all_shards:
            return {}
        return {"shards": f"{','.join(map(str, self.host_shards))} of {self.all_shards}"}

    def has_turn(self, number: int) -> bool:
        """Ranks with equal bytes take turns to save."""
        return self.equals[number % len(self.equals)] == self.rank
