#!/usr/bin/env python3
"""Time JAX programs on two platforms side by side, and check that their results agree.

    python compare.py xb_cpu cpu                  against XLA:CPU
    python compare.py xb_cuda cuda --big          against XLA:GPU
    python compare.py xb_cpu cpu -k 'loops|gpt'   only the workloads or groups that match
    python compare.py xb_cpu cpu --workloads varied_workloads.py --floors --json figures.json
    python compare.py xb_cpu torch --workloads model_workloads.py      against the twins in PyTorch

Each platform gets a process of its own per workload, with an empty compile cache, and the two take
turns. A ratio is the baseline's figure over ours: above 1 is better. Compile time includes whatever
the first call costs beyond a steady one; ram is the growth of the peak resident size after start-up,
plus 64 MB so that small programs tie. Results are compared on the first call and, with other
inputs, on a last one. A floor is the larger of a program's arithmetic over the device's peak, and
its arguments' and results' bytes over the bandwidth at that size.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import re
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

ROUNDS, SECONDS_PER_ROUND, SECONDS_PER_WORKER, SAMPLES = 5, 0.15, 600, 100_000


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def wait_until_idle() -> None:
    """A library's threads may spin long after a call, and would then take a core from the other platform."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def sample(array: Any) -> tuple[str, np.ndarray]:
    values = np.asarray(array).ravel()
    if values.size > SAMPLES:
        values = values[np.random.default_rng(0).integers(0, values.size, SAMPLES)]
    return f"{array.dtype}{array.shape}", values.astype(
        np.complex64 if values.dtype.itemsize < 8 else complex
    )


def floor_seconds(function: Any, inputs: Any, platform: str) -> float:
    import jax

    import xla_backend as xb
    from xla_backend.runtime.profiling.ceilings import bandwidth
    from xla_backend.runtime.registry import get_devices

    profile = xb.profile(function, *inputs, platform=platform, runs=1)
    arrays = jax.tree.leaves((inputs, jax.eval_shape(function, *inputs)))
    byte_count = sum(array.size * array.dtype.itemsize for array in arrays)
    peak = profile.peak_flops / (2 if any(array.dtype == np.float64 for array in arrays) else 1)
    traffic = bandwidth(get_devices(platform)[0], None, max(byte_count, 1 << 16))
    return max(sum(kernel.flops for kernel in profile.kernels) / peak, byte_count / traffic)


def work(arguments: argparse.Namespace) -> None:
    import jax
    from frameworks import OnJax, OnTorch

    signal.alarm(SECONDS_PER_WORKER)
    platform = os.environ["PLATFORM"]
    workloads = runpy.run_path(arguments.workloads)
    function, host_inputs = workloads["WORKLOADS"][arguments.worker][1](arguments.big)
    side = OnTorch("cuda" if arguments.big else "cpu") if platform == "torch" else OnJax(platform)
    inputs = side.put(host_inputs)
    build = side.builder(function, workloads.get("TWINS", {}).get(arguments.worker), inputs)
    megabytes_before, start = peak_megabytes(), time.perf_counter()
    compiled = build()
    outputs = jax.tree.leaves(side.wait(compiled(*inputs)))
    first = time.perf_counter() - start
    samples = [sample(side.fetch(x)) for x in outputs]
    side.fetch(side.first_element(outputs[-1]))
    del outputs
    print("@" + json.dumps(first), flush=True)
    for _ in sys.stdin:
        times: list[float] = []
        total = 0.0
        while total < SECONDS_PER_ROUND or len(times) < 2:
            outputs, start = None, time.perf_counter()
            outputs = side.wait(compiled(*inputs))
            times.append(time.perf_counter() - start)
            total += times[-1]
        start = time.perf_counter()
        side.fetch(side.first_element(jax.tree.leaves(outputs)[-1]))
        backlog = max(0, time.perf_counter() - start - 0.02)  # work that was reported done before it was
        wait_until_idle()
        print(
            "@"
            + json.dumps([median(times) + backlog / len(times), peak_megabytes() - megabytes_before + 64]),
            flush=True,
        )
    halved = jax.tree.map(lambda x: (x / 2).astype(x.dtype) if "float" in x.dtype.name else x, host_inputs)
    samples += [sample(side.fetch(x)) for x in jax.tree.leaves(compiled(*side.put(halved)))]
    Path(os.environ["SCRATCH"], "samples").write_bytes(pickle.dumps(samples))
    if arguments.floors and platform == arguments.platform:
        floor = floor_seconds(function, host_inputs, arguments.platform.removeprefix("xb_"))
        Path(os.environ["SCRATCH"], "floor").write_text(repr(floor))


class Worker:
    def __init__(self, platform: str, name: str, scratch: str) -> None:
        environment = {
            **os.environ,
            "PLATFORM": platform,
            "JAX_PLATFORMS": "cpu" if platform == "torch" else platform,
            "SCRATCH": scratch,
            "XLA_BACKEND_CACHE_DIR": scratch,
            "CUDA_CACHE_PATH": scratch,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self.scratch = Path(scratch)
        self.process = subprocess.Popen(
            [sys.executable, __file__, *sys.argv[1:], "--worker", name],
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=(self.scratch / "log").open("w"),
            env=environment,
        )
        self.first = self.answer()

    def failure(self) -> RuntimeError:
        log = (self.scratch / "log").read_text().strip()[-300:].replace("\n", " ")
        return RuntimeError(f"exit {self.process.wait()}: {log}")

    def answer(self) -> Any:
        for line in self.process.stdout:
            if line.startswith("@"):
                return json.loads(line[1:])
        raise self.failure()

    def round(self) -> tuple[float, float]:
        print(file=self.process.stdin, flush=True)
        return self.answer()

    def samples(self) -> list[tuple[str, np.ndarray]]:
        if self.process.wait():
            raise self.failure()
        return pickle.loads((self.scratch / "samples").read_bytes())


def measure(arguments: argparse.Namespace, name: str) -> dict[str, float]:
    workers: list[Worker] = []
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        try:
            for platform, scratch in (arguments.platform, a), (arguments.baseline, b):
                workers.append(Worker(platform, name, scratch))
            rounds = np.array([[worker.round() for worker in workers] for _ in range(ROUNDS)])
        finally:
            for worker in reversed(workers):
                worker.process.stdin.close()
                worker.process.wait()
        ours, theirs = workers
        for (our_type, x), (their_type, y) in zip(ours.samples(), theirs.samples(), strict=True):
            if our_type != their_type:
                raise RuntimeError(f"got {our_type}, expected {their_type}")
            error = np.linalg.norm(x - y) / (np.linalg.norm(y) or 1)
            if not error < (5e-2 if arguments.big or "float16" in our_type else 1e-3):
                raise RuntimeError(f"a result of type {our_type} differs by {error:.1e}")
        floor = {"floor ms": 1e3 * float((ours.scratch / "floor").read_text())} if arguments.floors else {}
    run = np.median(rounds[:, :, 0], 0)
    build = np.maximum([ours.first, theirs.first] - run, 1e-3)
    return {
        **floor,
        "ms": run[0] * 1e3,
        "base ms": run[1] * 1e3,
        "speed": np.median(rounds[:, 1, 0] / rounds[:, 0, 0]),
        "compile s": build[0],
        "base s": build[1],
        "compile": build[1] / build[0],
        "ram": rounds[-1, 1, 1] / rounds[-1, 0, 1],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("platform")
    parser.add_argument("baseline")
    parser.add_argument("-k", default="", help="a regular expression over workload and group names")
    parser.add_argument("--big", action="store_true", help="GPU sizes")
    parser.add_argument(
        "--need",
        nargs="*",
        default=[],
        metavar="KEY=RATIO",
        help="exit 1 below these; keys: a group, speed, worst, compile, ram",
    )
    parser.add_argument("--workloads", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--floors", action="store_true", help="also give each workload's floor")
    parser.add_argument("--json", type=Path, help="write the rows to this file, for chart.py")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments)
        return 0

    rows, failed, named = [], [], {}
    workloads = runpy.run_path(arguments.workloads)
    for name, (group, _) in workloads["WORKLOADS"].items():
        has_baseline = arguments.baseline != "torch" or name in workloads.get("TWINS", {})
        if has_baseline and re.search(arguments.k, f"{name} {group}"):
            try:
                row = measure(arguments, name)
            except RuntimeError as error:
                failed.append(name)
                print(f"{name:30} FAILED: {error}", flush=True)
                continue
            if not rows:
                print(" " * 40 + "".join(f"{key:>10}" for key in row))
            rows.append((group, row))
            named[name] = {"group": group, **row}
            print(f"{name:30}{group:10}" + "".join(f"{value:10.3f}" for value in row.values()), flush=True)
    if not rows:
        sys.exit("no workload ran")
    if arguments.json:
        arguments.json.write_text(json.dumps(named))
    summary = {group: geometric_mean(r["speed"] for g, r in rows if g == group) for group, _ in rows}
    summary |= {key: geometric_mean(r[key] for _, r in rows) for key in ("speed", "compile", "ram")}
    summary["worst"] = min(r["speed"] for _, r in rows)
    print(*(f"{key}={value:.2f}" for key, value in summary.items()), f"failed={len(failed)}")
    needs = (need.split("=") for need in arguments.need)
    return int(bool(failed) or any(summary[key] < float(ratio) for key, ratio in needs))


if __name__ == "__main__":
    sys.exit(main())
