"""One engine of the soak test: client.py SOCKET NUMBER COUNTS BOARD. It checks all that it loads.

It keeps its counts in a file that it maps, where they outlive a kill. The board is a file that the
test writes. It also runs with the library of release 0.1.
"""

import random
import sys
import time

import numpy as np

import kvring
from harness.engine import Engine, chain
from harness.memory import KINDS
from harness.subscriber import View, annex_of

COUNTS = (
    *kvring.Sources._fields,
    *("requests", "checked_blocks", "failed_loads", "tagged_hits", "erased_misses"),
    *("probed_keys", "prefetched_keys", "kept_keys", "block_events", "annexes"),
)
# Each user has a tag. One user saves at a time, and all before the second number are erased.
BOARD = ("user", "erased_users")
USER, ERASED_USERS = range(len(BOARD))
HOSTS, OLD_HOST = 4, 3
CONVERSATIONS = 400
IS_OLD_LIBRARY = not hasattr(kvring, "Probe")


class Visitor:
    def __init__(self, socket, number, counts, board):
        self.counts, self.board = counts, board
        self.random = random.Random(f"{number} {counts[COUNTS.index('requests')]}")
        self.is_modern = not IS_OLD_LIBRARY and number % HOSTS != OLD_HOST
        piece = (1024, 5000)[number // HOSTS % 2]
        memory = list(KINDS.values())[number % len(KINDS)]
        self.engine = Engine(socket, blocks=32, piece=piece, memory=memory)
        self.cache = self.engine.cache
        self.view = View(self.cache) if self.is_modern and number < 2 * HOSTS else None

    def count(self, name, more=1):
        self.counts[COUNTS.index(name)] += more

    def fetch(self, keys, **options):
        hit = self.engine.fetch(keys, timeout=self.random.choice([0.002, 0.05, 0.5]), **options)
        self.count("checked_blocks", hit)
        self.counts[: len(self.engine.sources)] += self.engine.sources
        return hit

    def save(self, keys, hit, **terms):
        if self.is_modern and self.random.random() < 0.3:
            terms["annexes"] = [annex_of(kvring.block_id(key)) for key in keys[hit:]]
        self.engine.save(keys[hit:], parent=keys[hit - 1] if hit else None, **terms)

    def look_ahead(self, keys):
        self.count("probed_keys", self.cache.probe(keys).wait().count)
        prefetch = self.cache.prefetch(keys, timeout=0.2)
        if self.random.random() < 0.3:
            prefetch.cancel()
        self.count("prefetched_keys", prefetch.wait())

    def hint(self, keys):
        keep = {"keep": self.random.choice([0, 0.1, 2]), "rolling": self.random.random() < 0.5}
        hints = self.random.choice([keep, {"soon": True}, {"over": True}, {"ended": "tool_call"}])
        held = self.cache.hint(keys, timeout=0.2, **hints).wait()
        self.count("kept_keys", held if hints.get("keep") else 0)

    def chat(self):
        name = min(self.random.randrange(CONVERSATIONS) for _ in range(2))
        keys = (chain(name % 8, 2) + chain(("turns", name), 14))[: self.random.randint(1, 16)]
        options, terms = {}, {}
        if not IS_OLD_LIBRARY and self.random.random() < 0.3:
            self.look_ahead(keys)
            options["ram_only"] = self.random.random() < 0.5
        if self.is_modern and self.random.random() < 0.1:
            terms["ttl"] = self.random.choice([0.1, 5])
        self.save(keys, self.fetch(keys, **options), **terms)
        if not IS_OLD_LIBRARY and self.random.random() < 0.2:
            self.hint(keys)
        if self.random.random() < 0.05:
            lookup = self.cache.lookup(keys)
            if self.random.random() < 0.5:
                lookup.cancel()

    def keys_of(self, user):
        return chain(("user", user, self.random.randrange(4)), 6)

    def serve_user(self):
        """The era is read first, so a save that is later than the user's erasure is refused."""
        era = self.cache.status().era if self.is_modern else 0
        user = int(self.board[USER])
        keys = self.keys_of(user)
        hit = self.fetch(keys)
        self.count("tagged_hits", hit)
        if era:
            self.save(keys, hit, erase_tag=f"user {user}", era=era)

    def seek_erased_user(self):
        erased = int(self.board[ERASED_USERS])
        user = erased - 1 - int(self.random.random() ** 4 * erased)
        assert not self.fetch(self.keys_of(user)), f"a block of user {user} came back"
        self.count("erased_misses", user > 0)

    def read_events(self):
        for event in self.view.read(timeout=0):
            assert event.annex in (b"", annex_of(event.id))
            self.count("block_events")
            self.count("annexes", bool(event.annex))
        del self.view.events[1:]

    def visit(self):
        (action,) = self.random.choices(
            [self.chat, self.serve_user, self.seek_erased_user], [7, 2, 1]
        )
        try:
            action()
        except kvring.Error:
            self.count("failed_loads")
        if self.view:
            self.read_events()
        self.count("requests")


def main(socket, number, counts_path, board_path):
    counts = np.memmap(counts_path, np.int64, "r+", shape=len(COUNTS))
    board = np.memmap(board_path, np.int64, "r", shape=len(BOARD))
    visitor = Visitor(socket, int(number), counts, board)
    while True:
        visitor.visit()
        time.sleep(visitor.random.uniform(0, 0.05))


if __name__ == "__main__":
    main(*sys.argv[1:])
