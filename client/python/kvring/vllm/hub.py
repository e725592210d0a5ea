"""Whether a model is exactly one commit of a repository on the Hugging Face hub."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONTENT_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# With HF_HUB_OFFLINE, vLLM puts this path in place of the repository's name.
_SNAPSHOT = re.compile(r"(?:.*/)?models--([^/]+)/snapshots/([0-9a-f]{40})/?")
# These all read the repository's own files, and the same ones.
_PLAIN_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"}
_SPEED_OPTIONS = {"enable_multithread_load", "num_threads", "concurrency", "memory_limit"}
_USUALLY_IGNORED = {"original/**/*"}
_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class Commit:
    name: str  # repository@commit
    files: list[Path]


def _loads_plainly(model: Any, load: Any) -> bool:
    ignored = load.ignore_patterns or []
    options = load.model_loader_extra_config or {}
    return (
        load.load_format in _PLAIN_FORMATS
        and not getattr(model, "model_weights", None)
        and isinstance(options, dict)
        and options.keys() <= _SPEED_OPTIONS
        and set([ignored] if isinstance(ignored, str) else ignored) <= _USUALLY_IGNORED
    )


def _snapshot(model: Any, download_dir: str | None) -> tuple[str, Path] | None:
    if match := _SNAPSHOT.fullmatch(model.model):
        return f"{match[1].replace('--', '/')}@{match[2]}", Path(model.model)
    # A branch can move between two reads, so only a revision that vLLM has pinned will do.
    commit = getattr(model.revision, "resolved", model.revision)
    if os.path.exists(model.model) or not (commit and _COMMIT.fullmatch(commit)):
        return None
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = "models--" + model.model.replace("/", "--")
    return f"{model.model}@{commit}", Path(
        download_dir or HF_HUB_CACHE, folder, "snapshots", commit
    )


def commit_of(model: Any, load: Any) -> Commit | None:
    """For a ModelConfig and a LoadConfig. Each of its files must still pass `is_intact`."""
    if not (_loads_plainly(model, load) and (found := _snapshot(model, load.download_dir))):
        return None
    name, folder = found
    weights = [*folder.glob("*.safetensors")] or [*folder.glob("*.bin"), *folder.glob("*.pt")]
    files = sorted([*weights, *folder.glob("*.index.json")])
    named_by_content = all(_CONTENT_HASH.fullmatch(file.resolve().name) for file in files)
    return Commit(name, files) if weights and named_by_content else None


def is_intact(file: Path) -> bool:
    """A drafter may come from the model's own files, and those are not read twice."""
    status = file.stat()
    return _has_its_name(file.resolve(), status.st_size, status.st_ctime_ns)


@functools.cache
def _has_its_name(blob: Path, size: int, _changed_at: int) -> bool:
    """The hub's cache names a large file by its SHA-256, and a small one as git does."""
    with blob.open("rb") as content:
        if len(blob.name) == 64:
            digest = hashlib.sha256()
        else:
            digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
        while chunk := content.read(_READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest() == blob.name
