"""Runs libFuzzer on each parser, under AddressSanitizer and UBSan."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz.seeds import seeds
from tests.support.paths import BIN, ROOT

WORK = BIN.parent / "fuzz"
FOUND = ROOT / "tests/fuzz/found"


def fuzz(name, sound_inputs, seconds, seed):
    """Carries on from the inputs that earlier runs found to be of interest."""
    corpus, log = WORK / name, WORK / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(sound_inputs):
        (corpus / f"seed{number}").write_bytes(data)
    for found in (FOUND / name).glob("*"):
        shutil.copy(found, corpus)
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-malloc_limit_mb=512"]
    # Out of memory, libFuzzer can take hours over its report.
    fuzzer = [
        "timeout",
        "--foreground",
        "--signal=KILL",
        str(seconds + 300),
        BIN / "fuzzer",
        "-print_funcs=0",
    ]
    command = [*fuzzer, corpus, *limits, f"-seed={seed}", f"-artifact_prefix={corpus}-"]
    with log.open("w") as output:
        result = subprocess.run(command, env=os.environ | {"TORCHD_FUZZ": name}, stderr=output)
    done = re.search(r"#(\d+)\s+DONE +cov: (\d+)", log.read_text(errors="replace"))
    passed = result.returncode == 0
    outcome = f"{int(done[1]):,} inputs, {done[2]} edges" if passed else f"FAILED, see {log}"
    print(f"{name}: {outcome}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(prog="./run fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", help="of parsers; all by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each parser")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    inputs = seeds()
    if unknown := set(arguments.names) - inputs.keys():
        parser.error(f"there is no parser {min(unknown)}; there are {', '.join(inputs)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [
            pool.submit(fuzz, name, inputs[name], arguments.seconds, arguments.seed)
            for name in arguments.names or inputs
        ]
    sys.exit(not all(run.result() for run in runs))


if __name__ == "__main__":
    main()
