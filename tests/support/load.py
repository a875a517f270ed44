"""Steady traffic, for things that must happen under it."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.testing import assert_close

from tests.support.daemon import until
from tests.support.wire import outputs_of


class Load:
    def __init__(self):
        self.answers, self.clients = [], []
        self.sent = []  # (when, the version that answered), in the order of the answers

    def wait(self, count=20):
        """Returns the versions that gave the next `count` answers to requests not yet sent."""
        start, now = len(self.sent), time.monotonic()

        def versions():
            return [version for when, version in self.sent[start:] if when > now]

        until(lambda: len(versions()) >= count or any(c.done() for c in self.clients))
        return Counter(versions()[:count])


def assert_each_from_its_version(answers, modules):
    """`answers` has (x, response) pairs. A version's are compared at once, as there are many."""
    by_version = defaultdict(list)
    for x, response in answers:
        output = outputs_of(response)["output"]
        assert len(output) == len(x)
        by_version[response.version].append((x, output))
    for version, pairs in by_version.items():
        inputs, outputs = map(torch.cat, zip(*pairs, strict=True))
        assert_close(outputs, modules[version](inputs))


@contextlib.contextmanager
def under_load(daemon, model, modules, clients=2):
    """No request may fail, and each answer must be that of `modules[version]`."""
    load, done = Load(), threading.Event()

    def client(seed):
        generator = torch.Generator().manual_seed(seed)  # the global one seeds the tests' modules
        while not done.is_set():
            x = torch.randn(2, 4, generator=generator)
            when = time.monotonic()
            response = daemon.call(model, {"x": x}).result()
            load.answers.append((x, response))
            load.sent.append((when, response.version))

    with ThreadPoolExecutor(clients) as pool:
        load.clients = [pool.submit(client, seed) for seed in range(clients)]
        try:
            load.wait(1)
            yield load
        finally:
            done.set()
        for future in load.clients:
            future.result()
    for x, response in load.answers[:: 1 + len(load.answers) // 1000]:
        assert_close(outputs_of(response)["output"], modules[response.version](x), equal_nan=True)
