"""A model's attachment to the sidecar. Any thread may call the model's `generate`."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationMixin

import kvring
from kvring.connector import clock
from kvring.connector.costs import Costs, Step
from kvring.connector.lookups import Lookups
from kvring.connector.retention import Arrival, Retention
from kvring.connector.search import Search
from kvring.connector.settings import CommonSettings
from kvring.connector.stats import Recorder, tier_of
from kvring.transformers import checks, identity
from kvring.transformers.generation import Generation
from kvring.transformers.identity import BLOCK_TOKENS
from kvring.transformers.transfer import Transfer

logger = logging.getLogger("kvring.transformers")


class Settings(CommonSettings):
    WHERE = "kvring.transformers.attach"


class _Geometry:
    key_tokens, has_window = BLOCK_TOKENS, False

    def blocks_of(self, keys: int) -> int:
        return keys


class PrefixCache:
    """It stands in for `model.generate` until `close()`. `stats` counts what it has done."""

    def __init__(self, model: Any, settings: Settings) -> None:
        # PEFT and torch.compile wrap the model whose `generate` does the work.
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        self._model: Any = next((one for one in modules if isinstance(one, GenerationMixin)), None)
        if self._model is None:
            kind = type(model).__name__
            raise kvring.UsageError(
                f"attach needs a model of transformers that can generate, not {kind}"
            )
        if isinstance(self._model.generate, PrefixCache):
            self._model.generate.close()
        self.stats: Counter[str] = Counter()
        self._settings, self._generate = settings, self._model.generate
        self._costs, self._recorder = Costs(steps_at_once=0), Recorder()
        self._lock = threading.Lock()  # for the buffer, the lookups, the costs and the figures
        self._said: set[str] = set()
        self._is_on = False
        with self.or_uncached(), torch.inference_mode(False):  # any mode may write the buffer
            sample, self.length_limit = checks.try_model(self._model)
            self._fingerprint = identity.fingerprint_of(self._model)
            factors = identity.factors_of(self._model, settings.weights_id)
            self._transfer = Transfer(sample, factors, settings)
            self._lookups = Lookups(
                self._transfer.cache, settings, _Geometry(), self._costs, self._recorder, logger
            )
            self._is_on = True
        self._model.generate = self

    def __call__(self, *args: Any, cache_salt: str | None = None, **options: Any) -> Any:
        if not isinstance(cache_salt, str | None):
            raise kvring.UsageError(f"cache_salt must be text, not {type(cache_salt).__name__}")
        for name in ("past_key_values", "custom_generate"):
            if options.get(name) is not None:
                self._say(f"it was given {name}")
                return self._generate(*args, **options)
        if not self._is_on:
            return self._generate(*args, **options)
        prompt = args[0] if args else options.get("inputs", options.get("input_ids"))
        generation = Generation(self, getattr(prompt, "shape", [0])[-1], cache_salt)
        with (
            self._model.register_forward_pre_hook(generation.before_pass, with_kwargs=True),
            self._model.register_forward_hook(generation.after_pass),
        ):
            output = self._generate(*args, **options)
        generation.finish()
        self._count()
        return output

    def close(self) -> None:
        """Gives the model its own `generate` back."""
        if self._model.generate is self:
            self._model.generate = self._generate
        with self._lock:
            if self._is_on:
                self._is_on = False
                self._transfer.cache.close()

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        """A copy of the model is not attached, and generates with its own weights."""
        return functools.partial, (type(self._model).generate, self._model)

    # ---- For a Generation ----

    @contextlib.contextmanager
    def or_uncached(self) -> Iterator[None]:
        """No failure of the cache may become a failure of `generate`."""
        try:
            yield
        except (checks.UncachedError, kvring.Error) as error:
            self._say(str(error))
        except Exception as error:
            self._say(f"{type(error).__name__}: {error}")

    def root_key(self, salt: str | None) -> bytes:
        """Raises unless the model is as it was when it was attached."""
        checks.check_mode(self._model)
        if identity.fingerprint_of(self._model) != self._fingerprint:
            raise checks.UncachedError(
                "the model's weights, dtype, device or configuration changed; attach it again"
            )
        return identity.root_key(self._model, salt)

    def retention(self, salt: str | None) -> Retention:
        """The salt is the erase tag. What is erased from now on, the call does not save."""
        return Retention(Arrival(self._transfer.cache.status().era), salt or None)

    def load(self, keys: list[list[bytes]], pads: list[int]) -> tuple[list[Any], int]:
        """The KV of a batch's first columns, as far as all rows have it, and their number."""
        tables = [b"".join(row) for row in keys]
        with self._lock, contextlib.ExitStack() as leases:
            found = {table: self._find(table, leases) for table in dict.fromkeys(tables)}
            rows = [(*found[table], pad) for table, pad in zip(tables, pads, strict=True)]
            columns = min(pad + count * BLOCK_TOKENS for _, count, pad in rows)
            if columns <= min(pads):
                return [], 0
            kv = self._transfer.new_kv(len(rows), columns + BLOCK_TOKENS)  # room for whole blocks
            for row, (hit, _, pad) in enumerate(rows):
                parts = [part[row, :, pad:] for part in kv]
                if hit and pad < columns and not self._load_row(hit, columns - pad, parts):
                    return [], 0
            return [part[:, :, :columns] for part in kv], columns

    def save(self, keys: list[bytes], start: int, row: list[Any], terms: Retention) -> None:
        with self._lock:
            if not (self._transfer.is_free() and self._transfer.cache.status().connected):
                return
            try:
                saved = self._transfer.save(keys, start, row, terms)
                self._recorder.add("saved_bytes", "", saved * self._transfer.block_bytes)
            except kvring.Error as error:
                self._recorder.add("failed_saves", "", 1)
                self._lookups.end_step()
                if self._lookups.is_connected:  # or it has been said
                    self._say(f"a save failed: {error}")

    def prefill_began(self, number: int, step: Step) -> None:
        with self._lock:
            self._costs.step_began(number, step)

    def prefill_ended(self, number: int) -> None:
        with self._lock:
            self._costs.step_ended(number, 0)

    # ---- Inside ----

    def _find(self, table: bytes, leases: contextlib.ExitStack) -> tuple[kvring.Hit | None, int]:
        """A pinned hit, and how many of its blocks are sooner loaded than computed."""
        if not table or not self._transfer.is_free():
            return None, 0
        keys = memoryview(table).cast("B", (len(table) // identity.KEY_BYTES, identity.KEY_BYTES))
        search = Search(keys, 0, len(keys), self._settings.always_load)
        if count := self._lookups.find(search):
            leases.callback(search.unpin)
        return search.hit, count

    def _load_row(self, hit: kvring.Hit, tokens: int, row: list[Any]) -> bool:
        blocks, began = -(-tokens // BLOCK_TOKENS), clock.now()
        try:
            self._transfer.load(hit, blocks, row)
        except kvring.Error as error:
            self._recorder.add("failed_loads", tier_of(hit.sources), 1)
            self._say(f"a load failed: {error}")
            return False
        self._costs.loaded(blocks, clock.now() - began)
        self._recorder.add_by_tier("hit_tokens", tokens, hit.sources)
        self._recorder.add_by_tier("loaded_bytes", blocks * self._transfer.block_bytes, hit.sources)
        return True

    def _count(self) -> None:
        with self._lock, self.or_uncached():
            self._lookups.end_step()  # releases the hits that were not loaded
            for name, values in self._recorder.take().items():
                if "_seconds" not in name:
                    self.stats[name] += int(sum(values))

    def _say(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            logger.warning("kvring: generate runs without the cache: %s", cause)
