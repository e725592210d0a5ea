"""For tests that need some real timeout to run out, and some other work to end within it."""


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
