"""The engine's own operations, without the daemon."""

import functools

from tests.bench.harness import CORES, run


def kinds(bench):
    def loop(code, mode, seconds):
        return run("bench_kinds", code, mode, seconds / 4, cores=CORES[:1])[0]

    names = {
        "untracked": "LibTorch alone",
        "none": "torchd, no kinds",
        "kinds": "torchd, with kinds",
    }
    for code in ("eager", "script"):
        contenders = {name: functools.partial(loop, code, mode) for mode, name in names.items()}
        title = f"1,000 additions of 4 elements, {code}: µs"
        bench.compare(title, contenders, {"LibTorch": ["LibTorch alone"]})


def clones(bench):
    def clone(code, generations, seconds):
        return run("bench_clones", code, generations, seconds / 4, cores=CORES[:1])[0]

    for code in ("eager", "script"):
        contenders = {f"generation {n:,}": functools.partial(clone, code, n - 1) for n in (1, 1000)}
        bench.compare(
            f"A clone of 20 layers, {code}: µs", contenders, {"generation 1": ["generation 1"]}
        )
