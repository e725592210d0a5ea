"""`make kills`."""

import os

import pytest

from harness import release
from harness.changes import Campaign


@pytest.mark.timeout(0)
def test_kills_lose_no_block_that_fits_and_bring_no_erased_one_back(folder, shm):
    campaign = Campaign(folder, shm, int(os.environ["SEED"]), release.built())
    counts = campaign.run(int(os.environ["KILLS"]))
    print(*(f"\n{name}: {count:,}" for name, count in sorted(counts.items())))
    assert len(+counts) == 5
