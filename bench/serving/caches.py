"""Each contender's cache: the servers that it needs, and what vLLM is told about them.

A peer's `defaults` are its best set-up, as docs/performance.md explains. To try another, name it
as a contender, such as `lmcache:chunk=256,mode=lmcache_driven`.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, ClassVar

from report.store import free_port, listens
from serving.processes import Server
from serving.results import BASELINE, EMPTY, KVRING

_HOST = "127.0.0.1"


class Cache:
    defaults: ClassVar[dict[str, Any]] = {}
    can_hit = True

    def __init__(self, settings: dict[str, Any], ram_bytes: int, scratch: Path, logs: Path) -> None:
        self.servers: list[Server] = []
        self.connector: dict[str, Any] | None = None
        self.environment = {"VLLM_RPC_BASE_PATH": str(scratch)}
        self.environment |= {k: str(v) for k, v in settings.items() if k.isupper()}
        self._settings = self.defaults | {k: v for k, v in settings.items() if not k.isupper()}
        self._ram_bytes, self._scratch, self._logs = ram_bytes, scratch, logs

    async def start(self) -> None:
        """Starts the servers, and fills in `connector` and `environment`."""

    def is_saving(self) -> bool:
        """Once vLLM has emptied its own cache. A peer holds that up until it has saved."""
        return False

    def stop(self) -> None:
        while self.servers:
            self.servers.pop().stop()

    async def _serve(self, name: str, command: Sequence[object], is_up: Callable[[], bool]) -> None:
        self.servers.append(Server(command, self._logs / f"{name}.log", self.environment))
        await self.servers[-1].wait_until(is_up)


class NoCache(Cache):
    can_hit = False


class Empty(NoCache):
    async def start(self) -> None:
        self.connector = {
            "kv_connector": "EmptyConnector",
            "kv_connector_module_path": "serving.empty_connector",
        }


class Kvring(Cache):
    @property
    def socket(self) -> Path:
        return self._scratch / "socket"

    async def start(self) -> None:
        await self._start_sidecar("kvringd")
        self.connector = {
            "kv_connector": "KvringConnector",
            "kv_connector_module_path": "kvring.vllm",
            "kv_connector_extra_config": {"socket": str(self.socket)} | self._settings,
        }

    async def restart_with_ssd(self, folder: Path) -> int:
        """Returns the new sidecar's process id. The engine attaches to it by itself."""
        self.stop()
        await self._start_sidecar("kvringd-ssd", "--ssd-dir", folder, "--ssd-size", "2GiB")
        return self.servers[0].pid

    def evict(self) -> None:
        subprocess.run(
            ["ipcctl", "evict", "--socket", self.socket], check=True, capture_output=True
        )

    async def await_reads(self) -> None:
        """Those that were under way when a hit was declined would reach into the next round."""
        await self.servers[0].wait_until(lambda: self._status()["pins"] == 0)

    def is_saving(self) -> bool:
        status = self._status()
        return bool(status["queued_operations"] or status["running_operations"])

    def _status(self) -> Any:
        command = ["ipcctl", "status", "--json", "--socket", str(self.socket)]
        return json.loads(subprocess.check_output(command))

    async def _start_sidecar(self, name: str, *flags: object) -> None:
        def is_up() -> bool:
            command = ["ipcctl", "status", "--socket", str(self.socket)]
            return subprocess.run(command, check=False, capture_output=True).returncode == 0

        command = ["kvringd", "--socket", self.socket, "--pool-size", self._ram_bytes, *flags]
        await self._serve(name, command, is_up)


class Lmcache(Cache):
    defaults: ClassVar[dict[str, Any]] = {
        "mode": "engine_driven",
        "chunk": 32,
        "eager_prefetch": True,
        "nonblocking_lookup_status": False,
        "save_decode_cache": True,
    }

    async def start(self) -> None:
        settings, port = dict(self._settings), free_port()
        mode, chunk = settings.pop("mode"), settings.pop("chunk")
        self.environment.setdefault("LMCACHE_LOG_LEVEL", "ERROR")  # or it logs every request
        command: list[object] = [sys.executable, "-m", "lmcache.v1.multiprocess.server"]
        command += ["--host", _HOST, "--port", port, "--supported-transfer-mode", mode]
        command += ["--l1-size-gb", self._ram_bytes / 2**30, "--no-l1-use-lazy"]
        command += ["--chunk-size", chunk, "--eviction-policy", "LRU", "--disable-observability"]
        command += ["--max-workers", len(os.sched_getaffinity(0))]
        if mode == "engine_driven":
            command += ["--shm-name", f"pool-{port}"]
        await self._serve("lmcache", command, listens(port))
        settings |= {"host": f"tcp://{_HOST}", "port": port, "mp_transfer_mode": mode}
        self.connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_extra_config": {f"lmcache.mp.{k}": v for k, v in settings.items()},
        }


class Mooncake(Cache):
    defaults: ClassVar[dict[str, Any]] = {
        "mode": "embedded",
        "load_async": True,
        "lookup_async": False,
        "save_decode_cache": True,
    }

    async def start(self) -> None:
        settings, port = dict(self._settings), free_port()
        mode = settings.pop("mode")
        programs = Path(str(distribution(MOONCAKE_PACKAGE).locate_file("mooncake")))
        flags = [f"--rpc_address={_HOST}", f"--rpc_port={port}", f"--metrics_host={_HOST}"]
        flags += [f"--metrics_port={free_port()}", "--enable_metric_reporting=false"]
        await self._serve("master", [programs / "mooncake_master", *flags], listens(port))
        store = {"metadata_server": "P2PHANDSHAKE", "master_server_address": f"{_HOST}:{port}"}
        if mode != "embedded":
            port = free_port()
            flags = [f"--host={_HOST}", f"--port={port}", "--threads=2"]
            flags += [f"--global_segment_size={self._ram_bytes}"]
            flags += [f"--{name}={value}" for name, value in store.items()]
            await self._serve("owner", [programs / "mooncake_client", *flags], listens(port))
        config = self._scratch / "mooncake.json"
        own_bytes = self._ram_bytes if mode == "embedded" else 0
        sizes = {"global_segment_size": own_bytes, "local_buffer_size": 16 << 20}
        config.write_text(json.dumps({**store, **sizes, "mode": mode, "protocol": "tcp"}))
        # With it, a segment in the same process is reached by memcpy and not through a socket.
        self.environment.setdefault("MC_STORE_MEMCPY", "1")
        self.environment["MOONCAKE_CONFIG_PATH"] = str(config)
        self.connector = {
            "kv_connector": "MooncakeStoreConnector",
            "kv_connector_extra_config": settings,
        }


MOONCAKE_PACKAGE = "mooncake-transfer-engine-non-cuda"
USUAL_KINDS = {BASELINE: NoCache, KVRING: Kvring, "lmcache": Lmcache, "mooncake": Mooncake}
KINDS = USUAL_KINDS | {EMPTY: Empty}


def parse(contender: str) -> tuple[type[Cache], dict[str, Any]]:
    """KIND, or KIND:KEY=VALUE,... A key in capitals is an environment variable."""
    kind, _, pairs = contender.partition(":")
    if kind not in KINDS:
        raise ValueError(f"the contender {kind} is unknown; use one of {', '.join(KINDS)}")
    settings: dict[str, Any] = {}
    for pair in filter(None, pairs.split(",")):
        key, _, value = pair.partition("=")
        try:
            settings[key] = json.loads(value)
        except json.JSONDecodeError:
            settings[key] = value
    return KINDS[kind], settings
