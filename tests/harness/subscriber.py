"""A reader of a subscription, which applies each event and holds it to the rules."""

import hashlib

import kvring
from harness.sidecar import eventually


def ids(keys):
    return {kvring.block_id(key) for key in keys}


def annex_of(key, size=200):
    return hashlib.shake_128(b"annex" + key).digest(size)


def annexes_of(keys, size=200):
    return [annex_of(key, size) for key in keys]


class View:
    def __init__(self, cache, annexes=True):
        self.subscription = cache.subscribe(annexes=annexes)
        self.tiers = {"ram": {}, "ssd": {}}  # each block's "stored" event, by its group and id
        self.events = []
        self.synced = False

    def read(self, timeout=0.02, **options):
        events = self.subscription.read(timeout, **options)
        for event in events:
            assert self.events or event.kind == "reset"
            self.events.append(event)
            if event.kind == "reset":
                self.tiers, self.synced = {"ram": {}, "ssd": {}}, False
            elif event.kind == "synced":
                assert not self.synced
                self.synced = True
            elif event.kind == "removed":
                del self.tiers[event.tier][event.group, event.id]
            else:
                known = self.tiers[event.tier].get((event.group, event.id))
                assert not known or (event.annex and not known.annex)
                self.tiers[event.tier][event.group, event.id] = event
        return events

    def until(self, condition, what=""):
        def holds():
            self.read()
            return condition()

        eventually(holds, what)
        return self

    def sync(self):
        return self.until(lambda: self.synced, "the snapshot ends")

    def ids(self, tier):
        return {name for _, name in self.tiers[tier]}

    def reach(self, ram=(), ssd=()):
        """Reads until it holds the blocks of exactly these keys."""
        wanted = (True, ids(ram), ids(ssd))
        return self.until(lambda: (self.synced, self.ids("ram"), self.ids("ssd")) == wanted)

    def annexes(self, tier, keys, group=0):
        return [self.tiers[tier][group, kvring.block_id(key)].annex for key in keys]

    def count(self, kind):
        return sum(event.kind == kind for event in self.events)

    def assert_parents_came_first(self):
        stored = [event for event in self.events if event.kind == "stored"]
        first = {(event.group, event.id): at for at, event in reversed(list(enumerate(stored)))}
        for at, event in enumerate(stored):
            assert first.get((event.group, event.parent), -1) < at
