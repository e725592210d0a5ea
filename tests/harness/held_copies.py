"""Holds a connector's real operations back, so that a test decides when each one happens."""

import contextlib

import kvring


class HeldCopies:
    """Copies of the kinds in `held` are submitted fenced, and wait for release() or fail().

    A held probe, prefetch or lookup runs, but its answer is not seen.
    """

    def __init__(self, monkeypatch):
        self.held, self.waiting = set(), {"load": [], "save": []}
        for kind in self.waiting:
            monkeypatch.setattr(kvring.Cache, kind, self.wrap(kind, getattr(kvring.Cache, kind)))
        for kind in (kvring.Probe, kvring.Prefetch, kvring.Lookup):
            monkeypatch.setattr(kind, "done", self.hide(kind.__name__.lower(), kind.done))

    def hide(self, kind, done):
        return lambda operation: kind not in self.held and done(operation)

    def wrap(self, kind, submit):
        def submit_fenced(cache, *arguments, **options):
            if kind not in self.held:
                return submit(cache, *arguments, **options)
            self.waiting[kind].append(submit(cache, *arguments, **options | {"fenced": True}))
            return self.waiting[kind][-1]

        return submit_fenced

    def hold(self, *kinds):
        self.held.update(kinds)

    def release(self, kind, count=None):
        """Returns when they have ended. With a count, later ones are still held."""
        if count is None:
            self.held.discard(kind)
        for operation in self.take(kind, count):
            operation.signal()
            with contextlib.suppress(kvring.Error):
                operation.wait()

    def fail(self, kind, count=None):
        for operation in self.take(kind, count):
            assert operation.cancel()

    def take(self, kind, count):
        waiting = self.waiting.get(kind, [])
        taken, waiting[:count] = waiting[:count], []
        return taken
