"""A few of the kills of `make kills`."""

import pytest

from harness import release
from harness.changes import Campaign


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("from_old", [True, False])
@pytest.mark.parametrize("tier", ["pool", "ssd"])
def test_kills_lose_no_block_that_fits_and_bring_no_erased_one_back(folder, shm, tier, from_old):
    campaign = Campaign(folder, shm, 1, release.built() if from_old else None)
    campaign.episode(tier, from_old)
    assert campaign.counts["blocks checked"] > 0 < campaign.counts["erased blocks checked"]
