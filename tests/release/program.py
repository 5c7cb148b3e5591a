"""A user's program, which runs on a release or on today's code. It uses only the first's API.

It reads pickled calls from its standard input, and answers each with a pickled result.
"""

import dataclasses
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np

import kvlane

PATIENCE = 20


class Rank:
    """An agent whose cache is `arrays`, `[layer, plane, block, token, head, dim]`."""

    def __init__(self, arrays, cache=None, mappable=False, **options):
        self.arrays = arrays
        if mappable:
            self.arrays = np.asarray(kvlane.allocate(arrays.shape, arrays.dtype))
            self.arrays[:] = arrays
        self.agent = kvlane.Agent(self.describe(**cache or {}), **options)
        self.handles = {}

    def describe(self, **options):
        return kvlane.Cache([tuple(layer) for layer in self.arrays], **options)

    def address(self):
        return self.agent.address

    def contents(self):
        return self.arrays

    def offer(self, *arguments, **options):
        self.handles["offer"] = self.agent.offer("request é", *arguments, **options)
        return self.handles["offer"].ticket

    def hold(self, tickets):
        self.handles["hold"] = self.agent.hold(tickets)

    def pull(self, *arguments, **options):
        self.handles["pull"] = self.agent.pull(*arguments, **options)

    def pull_by_id(self, *arguments):
        self.handles["pull"] = self.agent.pull_by_id("request é", *arguments)

    def call(self, kind, method, *arguments, **options):
        return getattr(self.handles[kind], method)(*arguments, **options)

    def outcome(self, kind):
        try:
            self.handles[kind].wait(PATIENCE)
        except kvlane.Error as error:
            return error.kind
        return "ok"

    def refusal(self, *arguments, **options):
        """Why a pull fails, whether at once or later."""
        try:
            self.pull(*arguments, **options)
        except kvlane.Error as error:
            return error.kind
        return self.outcome("pull")

    def received(self):
        """Once the pull has succeeded: what carried it, and its bytes."""
        pull = self.handles["pull"]
        pull.wait(PATIENCE)
        return pull.transport, pull.bytes

    def close(self):
        self.agent.close()


class HybridRank(Rank):
    """Its three layers are full attention, a window of 20 tokens, and a state."""

    def describe(self):
        full, sliding, state = self.arrays
        states = tuple(kvlane.Plane(p.reshape(len(p), -1), packing="state") for p in state)
        groups = [kvlane.Group([0]), kvlane.Group([1], window=20), kvlane.Group([2])]
        return kvlane.Cache([tuple(full), tuple(sliding), states], groups=groups)


class Weights:
    def __init__(self, path, **options):
        self.shard = kvlane.load_shard(path, **options)

    def save(self, file):
        self.shard.save(file)

    def update(self, version, folder):
        with self.shard.update(version) as update:
            update.load(folder)

    def contents(self):
        """All that a user can read of the shard, as one flat mapping."""
        found = {"layout": self.shard.layout, "version": self.shard.version}
        for name, tensor in self.shard.tensors.items():
            found[name] = tensor.dtype, tensor.shape, np.asarray(tensor).tobytes()
        for name, module in self.shard.modules.items():
            found |= {(name, key): value for key, value in dataclasses.asdict(module).items()}
        return found

    def close(self):
        del self.shard


def main():
    objects = {}

    def answer(number, name, arguments, options):
        if number in objects:
            return getattr(objects[number], name)(*arguments, **options)
        objects[number] = globals()[name](*arguments, **options)
        return None

    assert Path(kvlane._core.__file__).is_relative_to(sys.argv[1]), "another kvlane was imported"
    while sys.stdin.buffer.peek(1):
        call = pickle.load(sys.stdin.buffer)
        try:
            reply = answer(*call), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
