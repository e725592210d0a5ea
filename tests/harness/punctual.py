"""Makes real sidecars take no time on a rig's made-up clock.

That clock moves on with every step, however little the sidecar has been allowed to run meanwhile.
On a busy machine an answer would then be late, and the connector would rightly compute the hit. So
here an operation has ended when its submit returns, unless the test itself holds it up.
"""

import contextlib

import kvring
from harness.sidecar import Sidecar
from kvring import _native

MAX_ANSWER_NS = 60 * 10**9
LOAD_SECONDS_A_KEY = 2e-6


class PunctualSidecars:
    def __init__(self, monkeypatch):
        self.stopped = []  # the names of threads, and "all" for a frozen sidecar
        submit, end = kvring.Cache._submit, kvring.Load._end

        def submit_and_await(cache, function, request, operation):
            is_awaited = not self.is_held_up(request, operation)
            if is_awaited:
                request.timeout_ns = MAX_ANSWER_NS
            submit(cache, function, request, operation)
            # A load by layer is left to run, since the forward pass must wait for it by itself.
            if is_awaited and not request.flags & _native.BY_LAYER:
                assert operation._collect(MAX_ANSWER_NS), "the sidecar does not answer"

        def end_in_made_up_time(load, result):
            end(load, result)
            load.seconds = LOAD_SECONDS_A_KEY * result.count

        monkeypatch.setattr(kvring.Cache, "_submit", submit_and_await)
        monkeypatch.setattr(kvring.Load, "_end", end_in_made_up_time)
        monkeypatch.setattr(Sidecar, "frozen", self.noting(Sidecar.frozen))
        monkeypatch.setattr(Sidecar, "stuck", self.noting(Sidecar.stuck))

    def noting(self, stop):
        @contextlib.contextmanager
        def stop_and_note(sidecar, *names, **options):
            before, self.stopped = self.stopped, [*self.stopped, *(names or ["all"])]
            try:
                with stop(sidecar, *names, **options):
                    yield
            finally:
                self.stopped = before

        return stop_and_note

    def is_held_up(self, request, operation):
        if request.flags & _native.FENCED or set(self.stopped) - {"ssd"}:
            return True
        may_read = isinstance(operation, kvring.Prefetch | kvring.Hint | kvring.Lookup)
        return bool(self.stopped) and may_read and not request.flags & _native.RAM_ONLY


class PunctualAnswers(PunctualSidecars):
    """Only for the probes and pins, which have a deadline. Copies and reads take their time."""

    def is_held_up(self, request, operation):
        has_deadline = isinstance(operation, kvring.Probe) or request.flags & _native.RAM_ONLY
        return not has_deadline or super().is_held_up(request, operation)
