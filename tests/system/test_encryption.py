"""TLS to peers and to kvring-meta: who gets it, who is refused, and what the path can do."""

import contextlib
import shutil

import pytest

import kvring
from harness import release
from harness.certificates import Authority, Issued, openssl
from harness.cluster import PATIENT, PIECE, SECRET, Cluster, Host
from harness.engine import chain
from harness.meta import Meta
from harness.ports import free_port
from harness.proxy import BACK, TOWARDS, Tap
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
REQUIRED, OFF = ("--encryption", "required"), ("--encryption", "off")
CLEAR = "is not encrypted, since"
FEATURES_AT = 8 + 28  # in a connection: the frame's header, and the hello's fields before them


@pytest.fixture
def tap():
    with contextlib.closing(Tap()) as made:
        yield made


@pytest.fixture
def authority(folder):
    return Authority(folder / "authority")


@pytest.fixture
def cluster_with(folder, mounts, sidecars, engines):
    """Around a kvring-meta with these flags."""

    def make(*flags, secret=SECRET):
        (folder / "meta").mkdir()
        meta = mounts.enter_context(Meta(folder / "meta", *flags, secret=secret))
        return Cluster(folder, sidecars, engines, meta)

    return make


def host_behind(cluster, tap):
    tap.target = free_port()
    return cluster.host("--advertise", tap.address, port=tap.target)


def without_secret(cluster, *flags):
    flags += ("--meta", cluster.directory.url, "--listen", "127.0.0.1:0")
    return cluster.sidecars(*flags, env=PATIENT)


def join(cluster, sidecar):
    return Host(sidecar, cluster.engines(sidecar, piece=PIECE)).await_directory()


def await_log(process, part):
    eventually(lambda: part in process.log, f"it logs '{part}'")


def assert_both_fetch(a, b, encryption):
    for owner, requester in ((a, b), (b, a)):
        keys = chain(owner.sidecar.socket + requester.sidecar.socket, 12)
        owner.save(keys)
        assert requester.fetch(keys) == Sources(peer_ram=12)
    assert {peer["encryption"] for peer in b.sidecar.ask("peers")} == {encryption}


@pytest.mark.parametrize("flags", [(), OFF])
def test_a_secret_is_all_that_it_takes_to_hide_the_keys(cluster, tap, flags):
    a, b = host_behind(cluster, tap), cluster.host(*flags)
    a.save(KEYS)
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    assert tap.shows(kvring.block_id(KEYS[3])) == bool(flags)
    assert b.owner()["encryption"] == ("none" if flags else "secret")
    if flags:
        await_log(a.sidecar, f"{CLEAR} it has --encryption off")
    assert CLEAR not in b.sidecar.log


def test_whoever_takes_tls_out_of_both_hellos_only_ends_the_connection(cluster, tap):
    a, b = host_behind(cluster, tap), cluster.host()
    tap.masks = {(way, FEATURES_AT): 8 for way in (TOWARDS, BACK)}
    a.save(KEYS)
    assert b.fetch(KEYS) == Sources()
    await_log(a.sidecar, "the handshake was altered on the way")
    assert not tap.shows(kvring.block_id(KEYS[0]))


def test_a_bit_that_is_changed_on_the_way_is_a_miss(cluster, tap):
    a, b = host_behind(cluster, tap), cluster.host()
    tap.masks = {(BACK, 10_000): 1}
    a.save(KEYS)
    assert b.fetch(KEYS).peer_ram < len(KEYS)
    await_log(b.sidecar, "TLS failed")


def test_differing_secrets_are_named_on_both_sides(cluster_with):
    cluster = cluster_with(secret="another secret, just as long")
    for process in (cluster.sidecar(), cluster.directory):
        await_log(process, "the secrets differ")


@pytest.mark.parametrize("flags", [(), REQUIRED])
def test_a_host_of_release_0_1_is_served_with_a_warning_unless_encryption_is_required(
    cluster, flags
):
    old, new = cluster.host(build=release.built()), cluster.host(*flags)
    await_log(cluster.directory, f"{CLEAR} it is of release 0.1")
    for name, (owner, requester) in enumerate([(old, new), (new, old)]):
        owner.save(chain(name, 12))
        assert requester.fetch(chain(name, 12)) == Sources(peer_ram=0 if flags else 12)
    if flags:
        for host in (old, new):
            await_log(host.sidecar, "encryption is required here, and it is of release 0.1")
    else:
        await_log(new.sidecar, f"{CLEAR} it is of release 0.1")


def test_a_directory_that_requires_encryption_refuses_a_host_that_has_it_off(cluster_with):
    sidecar = cluster_with(*REQUIRED).sidecar(*OFF)
    await_log(sidecar, "encryption is required here, and it has --encryption off")
    assert not sidecar["cluster"]["asks_directory"]


def test_certificates_need_no_secret_and_admit_nobody_without_one(cluster_with, authority, folder):
    cluster = cluster_with(*authority.issue().flags(), secret=None)
    a, b = (join(cluster, without_secret(cluster, *authority.issue().flags())) for _ in "ab")
    assert_both_fetch(a, b, "certificates")

    forged = Authority(folder / "other").issue()._replace(ca=authority.path)
    await_log(without_secret(cluster, *forged.flags()), "unknown ca")
    await_log(cluster.directory, "its certificate is refused")
    await_log(without_secret(cluster), "encryption is required here, and it has no --tls-cert")


def test_a_name_keeps_out_the_other_certificates_of_the_authority(cluster_with, authority):
    name = ("--tls-name", "cache.corp.example")
    cluster = cluster_with(*authority.issue(name[1]).flags(), *name, secret=None)
    join(cluster, without_secret(cluster, *authority.issue(name[1]).flags(), *name))
    without_secret(cluster, *authority.issue("*.corp.example").flags())
    await_log(cluster.directory, "its certificate is refused: hostname mismatch")


def test_hosts_with_a_secret_take_up_certificates_one_at_a_time(cluster, authority):
    a, b = (cluster.host(*authority.issue().flags()) for _ in "ab")
    assert_both_fetch(a, b, "certificates")
    assert_both_fetch(a, cluster.host(), "secret")


def test_a_certificate_does_not_stand_in_for_the_secret(cluster_with, authority):
    cluster = cluster_with(*authority.issue().flags(), secret="another secret, just as long")
    await_log(cluster.sidecar(*authority.issue().flags()), "the secrets differ")


def test_certificates_are_renewed_without_a_restart(cluster, authority, folder):
    """To another authority, so that only the new files can let the last host in."""
    files = Issued(*(folder / name for name in Issued._fields))
    for source, path in zip(authority.issue(), files, strict=True):
        shutil.copy(source, path)
    owner, early = cluster.host(*files.flags()), cluster.host(*authority.issue().flags())
    assert_both_fetch(owner, early, "certificates")

    successor = Authority(folder / "successor")
    renewed = successor.issue()
    shutil.copy(renewed.cert, files.cert)
    assert_both_fetch(owner, cluster.host(*authority.issue().flags()), "certificates")
    await_log(owner.sidecar, f"the earlier certificates stay in use: --tls-key {files.key}")

    shutil.copy(renewed.key, files.key)
    shutil.copy(renewed.ca, files.ca)
    assert_both_fetch(owner, cluster.host(*successor.issue().flags()), "certificates")
    owner.save(KEYS)
    assert early.fetch(KEYS) == Sources(peer_ram=12), "its connection lives on"


def test_files_from_windows_and_one_file_for_all_work(cluster_with, authority, folder):
    issued, whole = authority.issue(), folder / "whole.pem"
    text = b"".join(path.read_bytes() for path in (issued.key, issued.cert))
    for path, data in ((whole, text), (issued.ca, issued.ca.read_bytes())):
        path.write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    flags = Issued(whole, whole, issued.ca).flags()
    cluster = cluster_with(*flags, secret=None)
    join(cluster, without_secret(cluster, *flags))


@pytest.mark.parametrize("program", ["kvringd", "kvring-meta"])
def test_wrong_flags_and_files_are_refused_by_name(program, authority, folder):
    good, locked, text = authority.issue(), folder / "locked.key", folder / "text"
    openssl("pkey", "-in", good.key, "-aes128", "-passout", "pass:hunter2", "-out", locked)
    text.write_text("no certificate\n")
    cases = {
        REQUIRED: "--encryption required needs --secret-file or --tls-cert",
        good.flags()[:4]: "--tls-ca is missing",
        ("--tls-name", "a"): "--tls-cert is missing",
        good.flags() + OFF: "--encryption off would leave --tls-cert unused",
        good._replace(ca=folder / "none").flags(): "none gives no certificate in PEM: No such file",
        good._replace(cert=text).flags(): f"--tls-cert {text} gives no certificate",
        good._replace(key=authority.issue().key).flags(): f"must be the key of {good.cert}",
        good._replace(key=locked).flags(): "with no pass phrase",
        authority.issue(days=-1).flags(): "has expired; renew it",
    }
    common = ("--listen", "127.0.0.1:0")
    if program == "kvringd":
        common += ("--socket", folder / "socket", "--pool-size", "16MiB", "--nics", "none")
        common += ("--meta", "kvring://127.0.0.1:1")
    for flags, complaint in cases.items():
        result = run(program, *common, *flags, timeout=20)
        assert result.returncode != 0
        assert complaint in result.stderr
