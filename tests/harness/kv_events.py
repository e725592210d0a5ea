"""A router's index, as strict as the strictest real one, fed from an engine's ZeroMQ publisher."""

from collections import Counter

import msgspec
import zmq

from harness.sidecar import eventually


class Index:
    """It fails on a child before its parent, and counts stores as llm-d does."""

    def __init__(self, endpoint):
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe(b"")
        self.socket.connect(endpoint)
        self.counts = Counter()  # by medium and hash
        self.tokens = {None: ()}  # of the whole prefix, by hash
        self.events, self.numbers = [], []
        self.is_greeted = False

    def read(self):
        while self.socket.poll(0):
            _, number, payload = self.socket.recv_multipart()
            self.numbers.append(int.from_bytes(number, "big"))
            events = msgspec.msgpack.decode(payload)[1]
            self.is_greeted |= not events
            for event in events if self.is_greeted else ():
                self.events.append(event)
                getattr(self, event["type"])(**event)
        return self

    def BlockStored(self, block_hashes, parent_block_hash, token_ids, block_size, medium, **_):
        assert len(token_ids) == block_size * len(block_hashes)
        if medium == "GPU" and parent_block_hash not in self.tokens:
            return
        prefix = self.tokens[parent_block_hash]
        for at, value in enumerate(block_hashes):
            self.tokens[value] = (*prefix, *token_ids[: (at + 1) * block_size])
            self.counts[medium, value] += 1
            assert medium == "GPU" or self.counts[medium, value] == 1

    def BlockRemoved(self, block_hashes, medium, **_):
        for value in block_hashes:
            self.counts.pop((medium, value), None)

    def AllBlocksCleared(self, **_):
        self.counts.clear()
        self.tokens = {None: ()}

    def prefixes(self, medium):
        return {self.tokens[value] for kind, value in self.read().counts if kind == medium}

    def stored(self, medium):
        events = self.read().events
        return [e for e in events if e["type"] == "BlockStored" and e["medium"] == medium]

    def await_greeting(self):
        eventually(lambda: self.read().is_greeted, "the engine notices the router")
        return self

    def await_blocks(self, **by_medium):
        """Exactly these prefixes."""
        eventually(lambda: all(self.prefixes(m) == set(p) for m, p in by_medium.items()))

    def close(self):
        self.socket.close(linger=0)


def prefixes_of(tokens, block_tokens, blocks=None):
    ends = range(block_tokens, len(tokens) + 1, block_tokens)
    return [tuple(tokens[:end]) for end in ends[:blocks]]
