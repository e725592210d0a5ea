"""Holds a connector's real operations back, so that a test decides when each one happens."""

import contextlib
import weakref

import kvring


class HeldCopies:
    """Copies of the kinds in `held` are submitted fenced, and wait for release() or fail().

    A held probe, prefetch or lookup runs, but its answer is not seen.
    """

    def __init__(self, monkeypatch):
        self.held, self.waiting = set(), {"load": [], "save": []}
        self.fenced = weakref.WeakSet()
        monkeypatch.setattr(kvring.Operation, "wait", self.hurry(kvring.Operation.wait))
        for kind in self.waiting:
            monkeypatch.setattr(kvring.Cache, kind, self.wrap(kind, getattr(kvring.Cache, kind)))
        for kind in (kvring.Probe, kvring.Prefetch, kvring.Lookup):
            monkeypatch.setattr(kind, "done", self.hide(kind.__name__.lower(), kind.done))

    def hurry(self, wait):
        """Nothing ends a held copy while the test's own thread waits for it."""
        return lambda it, timeout=None: wait(it, 0 if timeout and it in self.fenced else timeout)

    def hide(self, kind, done):
        return lambda operation: kind not in self.held and done(operation)

    def wrap(self, kind, submit):
        def submit_fenced(cache, *arguments, **options):
            if kind not in self.held:
                return submit(cache, *arguments, **options)
            options |= {"fenced": True, "timeout": options.get("timeout") or 600}
            operation = submit(cache, *arguments, **options)
            self.fenced.add(operation)
            self.waiting[kind].append(operation)
            return operation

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
