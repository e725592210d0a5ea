"""Chats through vllm-router. Both engines and the router are killed and started again, and each
chat goes on at the host that holds it."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from harness.routers import Host, VllmRouter, start_all

TOPICS = ("tides", "bread", "volcanoes", "chess", "bees", "violins")
FLAGS = ("--kv-cache-memory-bytes", 256 << 20)


def opening(topic):
    notes = " ".join(f"Note {number} is about {topic}." for number in range(60))
    return [{"role": "user", "content": f"{notes}\nWhat are these notes about?"}]


def take_turn(server, topic, messages):
    began = time.monotonic()
    answer = server.chat(messages, tokens=10)
    print(
        f"  {topic:10} host {answer.host}  {answer.cached_tokens:3} of {answer.prompt_tokens} "
        f"tokens cached  {time.monotonic() - began:4.1f} s  {answer.text!r}",
        flush=True,
    )
    messages.append({"role": "assistant", "content": answer.text})
    messages.append({"role": "user", "content": f"Tell me one fact about {topic}."})
    return answer


def main(model):
    with tempfile.TemporaryDirectory(dir="/tmp") as path, contextlib.ExitStack() as stack:
        folder, settings = Path(path), {"store_tokens": True}
        hosts = [
            stack.enter_context(
                Host(folder / name, model, ["--pool-size", "512MiB"], settings, flags=FLAGS)
            )
            for name in ("a", "b")
        ]
        router = stack.enter_context(VllmRouter(folder / "router", hosts, replay=False))
        print("Starting two engines with a sidecar each, and vllm-router", flush=True)
        start_all(*hosts, router)
        chats = {topic: opening(topic) for topic in TOPICS}
        print("The chats begin, on one host or the other:")
        homes = [take_turn(hosts[n % 2], *chat).host for n, chat in enumerate(chats.items())]
        print("They go on through the router:")
        for chat in chats.items():
            take_turn(router, *chat)

        print("Killing both engines and the router, and starting them again", flush=True)
        for service in (*hosts, router):
            service.kill()
        start_all(*hosts, router)
        router.await_announcements()
        print("They go on through the new router:")
        answers = [take_turn(router, *chat) for chat in chats.items()]
    at_home = sum(
        a.host == home and a.cached_tokens > 0 for a, home in zip(answers, homes, strict=True)
    )
    print(f"{at_home} of {len(chats)} chats went to the host that holds them.")
    return at_home != len(chats)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
