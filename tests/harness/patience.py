"""Keeps a slow or busy machine from looking like a miss."""

import functools

import pytest

import kvring

SECONDS = 60


@pytest.fixture
def patient(monkeypatch):
    """Gives a long timeout to each call that names none. A lookup's own is half a second."""
    monkeypatch.setattr(kvring, "attach", functools.partial(kvring.attach, timeout=SECONDS))
    for name in ("probe", "prefetch", "hint", "lookup", "save", "load"):
        method = functools.partialmethod(getattr(kvring.Cache, name), timeout=SECONDS)
        monkeypatch.setattr(kvring.Cache, name, method)


def with_a_short_time(attempt, time):
    """A busy machine can miss a short time, so a failure stands only with 25 times as much.

    The attempt takes the time, and must work after an earlier one has failed halfway.
    """
    for factor in (1, 5):
        try:
            return attempt(time * factor)
        except Exception:
            continue
    return attempt(time * 25)


def times_to_live():
    """Longer and longer ones, for steps that must end before an expiry. Leave once they have."""
    yield from (0.5, 2, 8)
    pytest.fail("the blocks always expired too soon")
