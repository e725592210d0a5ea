"""A worker's half: runs commands, and reports every one of them.

Without a cache it still answers each command, as failed, so that no block stays held.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kvring
from kvring.connector import clock
from kvring.connector.heads import Copies, Shards
from kvring.connector.hosts import Questions, Relay
from kvring.connector.stats import Recorder, tier_of
from kvring.vllm import retention
from kvring.vllm.adapters import Adapter, HeldAdapters
from kvring.vllm.groups import UnsupportedError
from kvring.vllm.memory import Memory
from kvring.vllm.messages import Commands, LoadCommand, Report, SaveCommand
from kvring.vllm.placement import Placement

logger = logging.getLogger("vllm.kvring")

# The whole batch waits for a load within its step, so that is not left to a frozen sidecar.
_STEP_LOAD_START_SECONDS = 0.5


@dataclass
class _Load:
    command: LoadCommand
    started: float
    operation: Copies[kvring.Load] | None = None
    problem: str = ""


@dataclass
class _Save:
    command: SaveCommand
    operation: Copies[kvring.Save]
    started: float


class WorkerSide:
    def __init__(
        self,
        attach: Callable[[Memory, str], Shards],
        attach_relay: Callable[[str], kvring.Cache],
        placement: Placement,
        adapters: HeldAdapters,
        recorder: Recorder,
    ) -> None:
        self._attach, self._adapters, self._recorder = attach, adapters, recorder
        self._attach_relay, self._placement, self._rank = attach_relay, placement, placement.rank
        self._relay: Relay | None = None
        self._eras = retention.Eras()
        self._memory: Memory | None = None
        self._cache: Shards | None = None
        self._nonce = ""
        self._outdated_nonce: str | None = None
        self._asleep = False
        self._commands = Commands()
        self._load_stream: Any = None
        self._loads: dict[str, _Load] = {}
        self._saves: list[_Save] = []
        self._due_saves: list[SaveCommand] = []
        self._step_loads: list[_Load] = []
        self._invalid_blocks: set[int] = set()
        self._waiting_layers: set[str] = set()  # those that are seen to wait for their loads
        self._report = Report(hosts={(placement.host, len(placement.host_ranks))})

    # ---- Attaching ----

    def register(self, describe: Callable[[], Memory]) -> None:
        self._detach()
        try:
            self._memory = describe()
            cache = self._cache = self._attach(self._memory, self._nonce)
        except (kvring.Error, OSError, UnsupportedError) as error:
            self._turn_off(error)
            return
        status = cache.status()
        logger.info(
            "kvring: %d layers, %s memory%s; %s",
            status.layers,
            status.route,
            f" because {status.staged_because}" if status.staged_because else "",
            "attached" if status.connected else f"waiting for the sidecar: {status.problem}",
        )

    def _turn_off(self, error: Exception) -> None:
        """The scheduler says so, once for all ranks."""
        self._memory = None
        self._report.problems.add(str(error))

    def _enter_namespace(self, nonce: str) -> None:
        if nonce != self._nonce:
            if self._relay:
                self._relay.cache.retire()
            self.close()
            self._nonce = nonce
        if nonce == self._outdated_nonce:
            self._report.outdated_nonces.add(nonce)
        elif self._cache is None and self._memory and not self._asleep:
            try:
                self._cache = self._attach(self._memory, nonce)
            except kvring.Error as error:
                self._turn_off(error)

    def close(self) -> None:
        self._detach()
        if self._relay:
            if self._nonce:  # no engine can draw it again
                self._relay.cache.retire()
            self._relay.cache.close()
        self._relay = None

    def _detach(self) -> None:
        """Returns once the sidecar has let go of the memory. No load under way counts any more."""
        if self._cache is not None:
            self._cache.close()
        self._cache = None
        for load in self._loads.values():
            load.problem = "the engine left its namespace"

    def memory_goes(self) -> None:
        self._asleep = True
        self._detach()

    def memory_is_back(self) -> None:
        self._asleep = False

    def weights_change(self) -> None:
        self._outdated_nonce = self._nonce
        self._detach()

    def _cache_for(self, adapter: Adapter | None, digest_of: Callable[[Any], str]) -> Shards:
        if self._cache is None:
            raise kvring.Error("no cache is attached", 0)
        if adapter and digest_of(adapter.request) != adapter.digests[self._rank]:
            raise kvring.Error("its adapter has changed", 0)
        return self._cache

    # ---- On a host without the scheduler ----

    def _is_far(self) -> bool:
        questions = self._commands.questions
        return questions is not None and questions.asker != self._placement.host

    def _follow_scheduler(self, questions: Questions) -> None:
        if self._cache:
            self._eras.note(self._cache.status().era, self._commands.step)
        if self._rank != self._placement.host_ranks[0]:
            return
        try:
            if self._relay is None:
                self._relay = Relay(self._attach_relay(self._nonce), self._placement.host)
            self._relay.ask(questions)
        except kvring.Error as error:
            self._turn_off(error)

    # ---- Loads ----

    def begin_step(self, commands: Commands) -> None:
        self._end_saves(self._due_saves)  # of a step that was cut short
        self._commands, self._due_saves = commands, commands.saves
        self._report.step = commands.step
        self._enter_namespace(commands.nonce)
        if commands.questions and self._is_far():
            self._follow_scheduler(commands.questions)
        if commands.loads and self._memory:
            self._load_stream = self._memory.stream_at_this_point()

    def start_loads(self) -> None:
        """vLLM calls this after it has launched the forward pass, to keep it off that path. On a
        GPU the copies still run beside the pass, since they wait only for what came before it."""
        for command in self._commands.loads:
            load = _Load(command, clock.now())
            try:
                load.operation = self._cache_for(command.adapter, self._adapters.to_be_used).load(
                    command.other_tokens.get(self._placement.host, command.token),
                    command.blocks,
                    first=command.first,
                    by_layer=command.in_this_step,
                    timeout=_STEP_LOAD_START_SECONDS if command.in_this_step else None,
                    stream=self._load_stream,
                )
            except kvring.Error as error:
                load.problem = str(error)
            if command.in_this_step:
                self._step_loads.append(load)
            else:
                self._loads[command.request_id] = load
        # Some layers, such as an MLA indexer, read their cache without asking first.
        if self._step_loads and self._memory and self._memory.layers.keys() - self._waiting_layers:
            self.finish_step_loads()

    def wait_for_layer(self, name: str) -> None:
        self._waiting_layers.add(name)
        for load in self._step_loads:
            if load.operation and self._memory and name in self._memory.layers:
                try:
                    load.operation.wait_layers(self._memory.layers[name] + 1)
                except kvring.Error:
                    continue  # the step runs on all the same, and its results are thrown away

    def finish_step_loads(self) -> None:
        for load in self._step_loads:
            if load.operation:
                try:
                    load.operation.wait()
                except kvring.Error as error:
                    load.problem = str(error)
            if not self._end_load(load):
                self._invalid_blocks.update(b for b in load.command.blocks[0] if b is not None)
        self._step_loads = []

    def _end_load(self, load: _Load) -> bool:
        command, problem = load.command, load.problem or (load.operation and load.operation.error)
        if problem:
            logger.warning("kvring: recomputing request %s: %s", command.request_id, problem)
            self._report.failed_loads.add(command.request_id)
            self._recorder.add("failed_loads", tier_of(command.sources), 1)
        elif self._memory and load.operation:
            self._report.load_seconds[command.request_id] = load.operation.seconds
            self._recorder.add("load_seconds", tier_of(command.sources), clock.now() - load.started)
            self._recorder.add_by_tier(
                "loaded_bytes", self._memory.bytes_of(command.blocks), command.sources
            )
        return not problem

    def end_step(self) -> None:
        """What takes time and is not the model's, so the scheduler does not count it as such."""
        began = clock.now()
        for request in self._commands.adapters:
            self._adapters.describe(request)
        if self._relay:
            self._report.answers |= self._relay.take_answers()
        for load in self._loads.values() if self._commands.wait_seconds else ():
            left = began + self._commands.wait_seconds - clock.now()
            if load.operation and left > 0:
                with contextlib.suppress(TimeoutError, kvring.Error):
                    load.operation.wait(left)
        self._report.waited_seconds = clock.now() - began

    def take_ended_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those among them that failed."""
        ended = {
            request_id
            for request_id, load in self._loads.items()
            if load.operation is None or load.operation.done()
        }
        return ended, {key for key in ended if not self._end_load(self._loads.pop(key))}

    def take_invalid_blocks(self) -> set[int]:
        invalid, self._invalid_blocks = self._invalid_blocks, set()
        return invalid

    # ---- Saves ----

    def start_saves(self) -> None:
        commands, self._due_saves = self._due_saves, []
        for command in commands:
            if not self._placement.has_turn(command.number):
                self._end_saves([command])
                continue
            try:
                cache = self._cache_for(command.adapter, self._adapters.last_used)
                arrival = command.retention.arrival
                era = self._eras.at(arrival.step) if self._is_far() else arrival.era
                operation = retention.save(
                    cache,
                    command.keys,
                    command.blocks,
                    command.parent,
                    command.retention,
                    era,
                    self._annexes(command),
                )
                self._saves.append(_Save(command, operation, clock.now()))
            except kvring.Error as error:
                logger.debug("kvring: a save was refused: %s", error)
                self._recorder.add("failed_saves", "", 1)
                self._end_saves([command])

    def _annexes(self, command: SaveCommand) -> list[bytes | None] | None:
        """One shard of a host brings them."""
        passage, placement = command.passage, self._placement
        if passage is None or placement.own_shards[0] != placement.host_shards[0]:
            return None
        return passage.annexes(len(command.keys) // len(passage.hashes))

    def _end_saves(self, commands: list[SaveCommand]) -> None:
        for command in commands:
            self._report.ended_saves[command.number] = 1

    def collect_saves(self) -> None:
        saves, self._saves = self._saves, []
        for save in saves:
            if not save.operation.done():
                self._saves.append(save)
                continue
            self._end_saves([save.command])
            if save.operation.error:
                self._recorder.add("failed_saves", "", 1)
            elif self._memory:
                self._recorder.add("save_seconds", "", clock.now() - save.started)
                self._recorder.add("saved_bytes", "", self._memory.bytes_of(save.command.blocks))

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        news = self._adapters.take_news()
        report.adapters = {(number, self._rank): value for number, value in news.items()}
        return report
