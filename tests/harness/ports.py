"""Ports that stay a test's own while its server has yet to start, or is down."""

import atexit
import collections
import contextlib
import itertools
import os
import socket

# Below the range from which Linux serves port 0 and the near end of each connection.
FIRST, COUNT = 20000, 12000
KEPT_CLAIMS = 128  # far more than one test takes

_turns = itertools.count(os.getpid() * 997)
_claims = collections.deque()


def free_port():
    """An abstract socket of its number keeps the tests of other processes from taking it."""
    for turn in itertools.islice(_turns, COUNT):
        port = FIRST + turn % COUNT
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0kvring-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            _claims.append(stack.pop_all())
            _release(KEPT_CLAIMS)
            return port
    raise OSError(f"no port from {FIRST} to {FIRST + COUNT - 1} is free")


@atexit.register
def _release(kept=0):
    while len(_claims) > kept:
        _claims.popleft().close()
