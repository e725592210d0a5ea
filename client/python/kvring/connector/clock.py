"""The connector's one source of time, so that a test can make a model as slow as it likes."""

import time

now = time.monotonic
