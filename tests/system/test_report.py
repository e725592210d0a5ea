"""`ipcctl report` tells what a maintainer needs, and holds no secret, key or token."""

import base64
import contextlib
import json
import os
import socketserver
import stat
import struct
import subprocess
import threading
from urllib.parse import quote

import pytest

import kvring
from harness import release
from harness.certificates import Authority
from harness.engine import chain
from harness.raw_client import RawClient
from harness.redis_servers import PASSWORD, Redis, read_reply
from harness.sidecar import BUILD, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 5)
WITHHELD = "(withheld)"
# The doctor then looks for no card.
QUIET = {"KVRING_NICS": "none"}


def report_text(path, *arguments, **env):
    result = run("ipcctl", "report", "-", "--socket", path, *arguments, env=QUIET | env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report(path, *arguments):
    return json.loads(report_text(path, "--checks=off", *arguments))


def forms_of(secret):
    """As it is, in a URL, in JSON, in hexadecimal, and in base64 at each of its three offsets."""
    raw = secret.encode() if isinstance(secret, str) else secret
    forms = [raw.decode("latin-1"), quote(raw, safe=""), json.dumps(raw.decode("latin-1"))[1:-1]]
    forms += [raw.hex()[:16], raw.hex()[:16].upper(), raw[:8][::-1].hex()]
    return forms + [base64.b64encode(raw[i:])[:12].decode() for i in range(3)]


def assert_hides(text, *secrets):
    assert [form for secret in secrets for form in forms_of(secret) if form in text] == []


def test_it_has_the_settings_state_misses_warnings_metrics_and_checks(sidecars, engines, folder):
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "4MiB", "--eviction", "lru")
    engines(sidecar, factors={"model": "org/m", "dtype": "bf16"}).save(KEYS)
    engines(sidecar, factors={"model": "org/m", "dtype": "fp16"}, instance="e").fetch(KEYS)
    for _ in range(3):
        with RawClient(sidecar.socket) as client:
            client.command("nonsense")
    eventually(lambda: [row for row in sidecar.ask("log") if row["times"] == 3])
    found = json.loads(report_text(sidecar.socket))
    assert found["version"].startswith(found["status"]["version"])
    assert found["host"]["kernel"] == os.uname().release
    assert found["process"]["pid"] == sidecar.process.pid
    assert any(kind.startswith("control: ") for kind in found["process"]["threads"])
    assert found["health"] == {"alive": True}
    assert found["settings"].items() >= {
        ("pool-size", "64MiB"),
        ("eviction", "lru"),
        ("ssd-dir", f"{folder}/ssd"),
        ("huge-pages", "on"),
        ("lease-timeout", "30s"),
        ("ttl", None),
    }
    assert [row["times"] for row in found["log"] if "'nonsense'" in row["message"]] == [3]
    (why,) = (row for row in found["why"] if row["instance"] == "e")
    assert {"cause": "never_saved", "lookups": 1, "keys": 5} in why["misses"]
    differences = why["near_namespaces"][0]["differences"]
    assert differences == [{"what": "dtype", "here": "fp16", "there": "bf16"}]
    assert "kvring_blocks 5" in found["metrics"]
    assert {"memlock", "O_DIRECT"} <= {row["check"] for row in found["doctor"]}
    assert (len(found["clients"]), len(found["rings"]), len(found["ssd"])) == (2, 2, 1)
    for row in found["namespaces"]:
        del row["label"]
    assert WITHHELD not in json.dumps(found)


def test_the_log_keeps_the_latest_different_warnings(sidecar):
    for name in [*range(70), 10]:
        with RawClient(sidecar.socket) as client:
            client.command(f"command {name}")
    eventually(lambda: [row["times"] for row in sidecar.ask("log")[-1:]] == [2])
    names = [row["message"].split()[-1].strip("'") for row in sidecar.ask("log")]
    assert names == [*map(str, range(6, 10)), *map(str, range(11, 70)), "10"]


def test_planted_secrets_keys_and_tokens_are_left_out(sidecars, engines, folder):
    secret, salt, tag = "cluster-secret-0123456789abcdef0", "tenant-salt-4711", "jane.doe-1234"
    variable, login, signature = "hf_0123456789abcdef", "storage-login-9876", "signed-24680135"
    tokens = struct.pack("<4I", 128000, 91827, 36455, 77123)
    (folder / "secret").write_text(secret)
    issued = Authority(folder / "tls").issue()
    with Redis(folder / "redis") as redis:
        flags = ("--meta", redis.url, "--secret-file", folder / "secret", *issued.flags())
        env = QUIET | {"HF_TOKEN": variable, "KVRING_PASSWORD": variable}
        sidecar = sidecars(*flags, "--listen", "127.0.0.1:0", env=env)
        eventually(lambda: sidecar["cluster"]["asks_directory"])
        models = [f"s3://me:{login}@bucket/m", f"https://host/{'m' * 30}?signature={signature}"]
        for number, model in enumerate(models):
            engine = engines(sidecar, factors={"model": model, "salt": f"{salt}{number}"})
            engine.fetch(KEYS, timeout=60), engine.save(KEYS, annexes=[tokens] * 5, erase_tag=tag)
        sidecar.ctl("erase", "tag", tag, "--local")
        run("ipcctl", "why", redis.url, "--socket", sidecar.socket)
        eventually(lambda: quote(PASSWORD, safe="") in sidecar.log)
        text = report_text(sidecar.socket, "--", *flags, KVRING_META=redis.url, **env)
        sidecar.stop()
    key = base64.b64decode("".join(issued.key.read_text().splitlines()[1:-1]))
    assert_hides(text, PASSWORD, secret, salt, tag, variable, login, signature, tokens, *KEYS)
    assert_hides(text, key[36:], "128000, 91827")
    found = json.loads(text)
    assert (found["settings"]["meta"], found["settings"]["meta-tls-key"]) == (WITHHELD, None)
    assert found["status"]["cluster"]["directory"] == f"redis://{redis.address}"
    assert any(f"no instance '{WITHHELD}'" in row["message"] for row in found["log"])
    assert found["why"][1]["near_namespaces"][0]["differences"][1]["what"] == "salt"


def test_factors_that_were_refused_or_cut_short_are_left_out(sidecar, engines):
    salts = ["first-salt-4711", "other-salt-0815"]
    signatures = [KEYS[0].hex(), KEYS[1].hex()]
    for number, signature in enumerate(signatures):
        url = f"https://host/m?credential={'c' * 200}&signature={signature}"
        engines(sidecar, factors={"model": url, "kvring.name": url}, instance=f"{number}").fetch(
            KEYS
        )
    engines(sidecar, factors={"salt": salts[0]}, instance="e", shards=2)
    with pytest.raises(kvring.UsageError, match=salts[1]):
        engines(sidecar, factors={"salt": salts[1]}, instance="e", shards=2, shard=1)
    eventually(lambda: "factor 'salt'" in sidecar.log)  # the log's thread notes it for the report
    text = report_text(sidecar.socket, "--checks=off")
    assert f"factor 'salt' is '{WITHHELD}" in text
    assert_hides(text, *salts, *(signature[-20:] for signature in signatures))


def test_a_server_that_repeats_a_command_is_not_quoted(sidecars):
    echoed = KEYS[0].hex()

    class Refusing(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                while read_reply(self.rfile):
                    self.wfile.write(f"-ERR unknown command, with args: '{echoed}'\r\n".encode())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"redis://127.0.0.1:{server.server_address[1]}"
            sidecar = sidecars("--meta", url, "--listen", "127.0.0.1:0", env=QUIET)
            eventually(lambda: echoed in sidecar.log)
            text = report_text(sidecar.socket)
        finally:
            server.shutdown()
    assert_hides(text, KEYS[0])
    assert f"said: ERR unknown command, with {WITHHELD}" in text


def test_with_no_sidecar_it_says_why_one_would_not_start(folder):
    secret = "given-in-place-of-its-path"
    meta = {"KVRING_META": "kvring://127.0.0.1:1"}
    text = report_text(folder / "none", "--", "--pool-size=3TiB", "--secret-file", secret, **meta)
    assert_hides(text, secret)
    found = json.loads(text)
    assert "no sidecar answers" in found["status"]["error"]
    checks = {row["check"]: row for row in found["doctor"]}
    assert "--secret-file must be the path of a file" in checks["start"]["detail"]
    assert checks["memory limit"]["verdict"] == "failed"
    text = report_text(folder / "none", "--", "--meta-password-file", "two", secret)
    assert_hides(text, secret)
    assert "refused its options" in json.loads(text)["doctor"]["error"]
    assert list(folder.iterdir()) == []


def test_a_frozen_sidecar_shows_its_threads_and_rings_to_the_admin_alone(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"a={folder}/a")
    cache = engines(sidecar, instance="not-of-a").cache
    with sidecar.frozen():
        cache.lookup(KEYS, timeout=60)
        command = [BUILD / "bin/ipcctl", "report", "-", "--checks=off", "--socket", folder / "a"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tenant:
            found = report(sidecar.socket)
            own = tenant.stdout.read()
    assert found["process"]["state"] == "T (stopped)"
    assert (list(found["status"]), found["rings"][0]["sq_depth"]) == (["error"], 1)
    assert ("not-of-a" in own, list(json.loads(own)["status"])) == (False, ["error"])


def test_with_the_control_thread_stuck_it_still_has_the_settings(sidecar):
    with sidecar.stuck("control"):
        found = report(sidecar.socket)
    assert "error" in found["health"]
    assert found["settings"]["pool-size"] == "64MiB"
    assert any(kind.startswith("control: t") for kind in found["process"]["threads"])


def test_a_tenant_is_told_of_nothing_but_its_own(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"a={folder}/a,rival={folder}/rival")
    engines(f"{folder}/rival", instance="rival-1", factors={"model": "rival-model"}).save(KEYS)
    engines(f"{folder}/a", instance="ours").fetch(KEYS)
    text = report_text(folder / "a")
    found = json.loads(text)
    assert "rival" not in text
    assert [row["instance"] for row in found["clients"] + found["why"]] == ["ours", "ours"]
    assert not {"settings", "log", "metrics", "process", "ssd", "peers"} & set(found)
    for command in ("settings", "log", "metrics"):
        with RawClient(f"{folder}/a") as client:
            assert "needs the admin socket" in str(client.command(command))
    assert "rival" in json.dumps(report(sidecar.socket))


def test_release_0_1_gives_what_it_has(sidecars, engines):
    sidecar = sidecars(build=release.built())
    engines(sidecar, factors={"model": "m", "salt": "tenant-salt-4711"}).save(KEYS)
    found = report(sidecar.socket)
    assert (found["status"]["version"], found["status"]["blocks"]) == ("0.1.0", 5)
    assert found["namespaces"][0]["factors"] == {"model": "m", "salt": WITHHELD}
    assert "no command 'settings'" in found["settings"]["error"]
    assert_hides(json.dumps(found), "tenant-salt-4711")


def test_it_writes_a_private_file_and_overwrites_none(folder, monkeypatch):
    monkeypatch.chdir(folder)
    flags = ("--socket", folder / "none", "--checks", "off")
    result = run("ipcctl", "report", *flags)
    (file,) = folder.glob("kvring-report-*.json")
    assert (file.name in result.stderr, stat.S_IMODE(file.stat().st_mode)) == (True, 0o600)
    written = file.read_text()
    assert "host" in json.loads(written)
    (folder / "link").symlink_to("elsewhere")
    for words, message in [
        ([file], "exists; remove it"),
        (["link"], "exists; remove it"),
        (["a/b"], "cannot create a/b"),
        (["a", "b"], "write it as"),
    ]:
        result = run("ipcctl", "report", *words, *flags)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert (file.read_text(), len(os.listdir(folder))) == (written, 2)


def test_a_full_disk_is_an_error_and_leaves_no_file(mount, folder):
    full = mount("tmpfs", "size=4k")
    (full / "other").write_bytes(bytes(4096))
    result = run("ipcctl", "report", full / "r", "--socket", folder / "none", "--checks=off")
    assert (result.returncode, "No space left" in result.stderr) == (1, True)
    assert os.listdir(full) == ["other"]
