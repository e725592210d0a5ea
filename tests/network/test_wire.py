"""What someone on the path can read."""

import pytest

from harness.cluster import SECRET
from harness.engine import chain
from harness.network import Tap, readable, telltales
from harness.sidecar import run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient", "patient_peers")

KEYS = chain("a", 16)


@pytest.mark.parametrize("flags", [(), ("--encryption", "off")], ids=["default", "off"])
def test_no_key_namespace_or_block_is_readable_unless_encryption_is_off(lab, site, flags):
    tap = Tap(lab)
    directory = site.start_directory(*flags).machine.ipv4
    owner, requester, heir = site.host(*flags, ssd="4MiB"), site.host(*flags), site.host(*flags)
    at_owner, at_requester, at_heir = (host.machine.ipv4 for host in (owner, requester, heir))
    signs = telltales(owner, KEYS) | {"secret": [SECRET.encode()], "engine's key": KEYS}
    names, everything = {"key": 1, "namespace": 1}, {"key": 1, "namespace": 1, "block": 1}

    def check(in_the_clear):
        """In the clear all of that shows, which proves that the search would find it."""
        seen = tap.take()
        assert all(seen[ends] for ends in in_the_clear)
        if flags:
            assert {ends: readable(seen[ends], signs) for ends in in_the_clear} == in_the_clear
        else:
            assert readable(b"".join(seen.values()), signs) == {}

    owner.save(KEYS)
    check({(at_owner, directory): names})

    fetch = {(at_requester, directory): names, (at_requester, at_owner): names}
    fetch[at_owner, at_requester] = everything
    assert requester.fetch(KEYS) == Sources(peer_ram=16)
    check(fetch)

    owner.evict(), requester.evict()
    assert requester.fetch(KEYS) == Sources(peer_ssd=16)
    check(fetch)

    drain = ("drain", "--to", heir["cluster"]["address"], "--socket", requester.sidecar.socket)
    assert run("ipcctl", *drain).returncode == 0
    assert heir.fetch(KEYS) == Sources(ram=16)
    check({(at_requester, at_heir): everything})

    owner.sidecar.ctl("erase", "namespace", signs["namespace"][0].hex())
    assert heir.fetch(KEYS) == Sources()
    check({(directory, at_heir): {"namespace": 1}})
