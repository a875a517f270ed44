"""How soon a change reaches every member, and what a fleet asks of its bucket."""

import random
import time
from collections import Counter
from functools import partial

import safetensors.torch
import torch

from tests.bench.harness import print_table
from tests.support.daemon import until
from tests.support.fleet import Fleet
from tests.support.modules import save_holder
from tests.support.s3 import S3, Proxy


def converge(bench):
    """From the start of a change until each member's own answer has it."""
    s3 = bench.enter_context(S3(bench.new_folder()))
    for megabytes in (1, 128):
        weights = {"w": torch.randn(megabytes * 2**18)}
        folder = save_holder(bench.new_folder() / "m", weights)

        def push(daemon, weights=weights):
            data = safetensors.torch.save({"w": weights["w"].normal_()})
            return partial(daemon.push, "m", data)

        def rollback(daemon, members):
            arrive(members, push(daemon)().version)
            return lambda: daemon.ctl("rollback", "m")["version"]

        def arrive(members, version):
            for member in members:
                until(lambda member=member: member.info("m").current_version == version)

        def timed(change, members):
            time.sleep(random.random())  # or the turns would keep step with the polls
            start = time.perf_counter()
            done = change()
            arrive(members, getattr(done, "version", done))
            return 1000 * (time.perf_counter() - start)

        with Fleet(s3, "1s") as one, Fleet(s3, "1s") as slow, Fleet(s3, "100ms") as quick:
            groups = {
                "one daemon, state folder": [bench.start(folder)],
                "one member": [one.add(folder)],
                "three, polling every 1 s": [slow.add(folder) for _ in range(3)],
                "three, every 100 ms": [quick.add(folder) for _ in range(3)],
            }
            baseline = {"state folder": ["one daemon, state folder"]}
            bench.compare(
                f"A push of {megabytes} MiB serves everywhere, ms",
                {k: lambda _, g=g: timed(push(g[0]), g) for k, g in groups.items()},
                baseline,
            )
            bench.compare(
                f"A rollback of {megabytes} MiB serves everywhere, ms",
                {k: lambda _, g=g: timed(rollback(g[0], g), g) for k, g in groups.items()},
                baseline,
            )
    count_requests(bench, s3)


def count_requests(bench, s3):
    weights = {"w": torch.randn(128 * 2**18)}
    folder = save_holder(bench.new_folder() / "m", weights)
    with Proxy(s3) as own, Proxy(s3) as others, Fleet(s3, "1s") as fleet:
        pushing, _ = fleet.add(folder, through=own), fleet.add(through=others)

        def row(name, proxy, kept=lambda *_: True):
            seen = [each for each in proxy.seen if kept(*each)]
            kinds = Counter("LIST" if "prefix" in query else method for method, _, query in seen)
            counts = kinds["LIST"], kinds["GET"], kinds["PUT"] + kinds["POST"]
            return name, *map(str, counts)

        time.sleep(3)
        others.seen.clear()
        time.sleep(60)
        rows = [row("A member in an idle minute", others)]
        for proxy in (own, others):
            proxy.seen.clear()
        fleet.until_all_serve("m", pushing.push("m", weights).version)

        def is_no_poll(_method, path, query):
            return not query.get("prefix", "").endswith("manifests/") and "/replicas/" not in path

        rows.append(row("The member that takes a push of 128 MiB", own, is_no_poll))
        rows.append(row("Each that follows it", others, is_no_poll))
    print_table(("Requests to the bucket", "LIST", "GET", "PUT or POST"), rows)
