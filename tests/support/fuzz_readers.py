"""Feeds damaged input to each reader that we wrote. Only our own errors may come of it, and no wrong result.

python -m tests.support.fuzz_readers saved --seconds 600
"""

import argparse
import contextlib
import copy
import itertools
import logging
import random
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
from jaxlib import xla_client

import xla_backend as xb
from codegen.targets.table import TargetError, built_in_targets, find_target
from xla_backend.pjrt.device_set import read_placement
from xla_backend.saved import container

X = np.float32([1, 2, 3])
_ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**70,
    0.5,
    "",
    "leaf",
    "key:x",
    "f32",
    [],
    [[]],
    [-1],
    ["f32", [-1]],
    {},
]
_TARGET_FILE = b'triple = "riscv32-acme-none-elf"\ncpu = "generic-rv32"\npointer_bits = 32\nllc = "./llc"\n'


def damaged(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 8])):
        start = dice.randrange(min(len(data), dice.choice([64, 1024, len(data)])) + 1)
        stop = start + dice.choice([0, 1, 1, 4, len(data)])
        piece = data[dice.randrange(len(data) + 1) :][:20]
        data[start:stop] = dice.choice([b"", b"\0", b"\xff" * 9, dice.randbytes(1), piece])
    return bytes(data)


def _places(value):
    """Each container in some JSON with each of its keys, apart from the code, which has to be trusted."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        if key not in ("content", "sections"):
            yield value, key
            yield from _places(value[key])


def _resealed(saved, dice):
    """With a right checksum, as a faulty writer would make it."""
    manifest = copy.deepcopy(saved.manifest)
    holder, key = dice.choice(list(_places(manifest)))
    if dice.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(dice.choice(_ODD_VALUES))
    return container.pack(container.Container(manifest, saved.sections))


def saved_executables(folder):
    path, tree = folder / "model.xbx", {"x": X, "rest": [None, (2.0,)]}
    xb.compile(lambda tree: {"y": tree["x"] * tree["rest"][1][0]}, tree).save(path)
    image = path.read_bytes()

    def attempt(dice):
        is_resealed = dice.random() < 0.5
        content = (
            _resealed(container.unpack(memoryview(image), ""), dice) if is_resealed else damaged(image, dice)
        )
        path.write_bytes(content)
        with contextlib.suppress(xb.Error):
            result = xb.load(path)(tree)
            assert is_resealed or (content == image and result["y"].tolist() == [2, 4, 6])

    return attempt


def cache_entries(folder):
    text, options = jax.jit(lambda x: 2 * x).lower(X).as_text(), xb.Options(cache_dir=folder)

    def compile_and_check():
        assert xb.compile(text, options=options)(X).tolist() == [2, 4, 6]
        for thread in threading.enumerate():
            if thread.name == "xla-backend cache":
                thread.join()

    compile_and_check()
    (path,) = folder.glob("*/*.xbc")
    image = path.read_bytes()

    def attempt(dice):
        path.write_bytes(damaged(image, dice))
        compile_and_check()

    return attempt


def compile_options(folder):
    options = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = 2, 3
    options.device_assignment = xla_client.DeviceAssignment.create(np.arange(6).reshape(2, 3))
    whole = options.SerializeAsString()
    placement = read_placement(whole)
    assert placement.device_ids == list(range(6))
    build = b"\x20\2\x28\3\x4a%c%s" % (len(placement.assignment), placement.assignment)
    short = b"\x1a%c%s" % (len(build), build)
    assert read_placement(short) == placement

    def attempt(dice):
        with contextlib.suppress(xb.Error):
            assert read_placement(damaged(dice.choice([whole, short]), dice)).device_ids

    return attempt


def triples(folder):
    known, path = [target.triple for target in built_in_targets()], folder / "chip.toml"
    parts = [*{part for triple in known for part in triple.split("-")}, "macos14.2", "darwin23", "android9."]

    def attempt(dice):
        name = dice.choice([*known, "-".join(dice.sample(sorted(parts), dice.randrange(5)))])
        name = damaged(name.encode(), dice).decode(errors="surrogateescape") + dice.choice(["", "", ".toml"])
        if dice.random() < 0.3:
            path.write_bytes(damaged(_TARGET_FILE, dice))
            name = str(path)
        with contextlib.suppress(TargetError):
            triple = find_target(name).triple
            assert triple.isascii() and triple.isprintable() and '"' not in triple

    return attempt


READERS = {"saved": saved_executables, "cache": cache_entries, "options": compile_options, "triples": triples}


def fuzz(reader, seeds, folder):
    """Returns how many inputs it tried. An exception says which seed it came from."""
    attempt, count = READERS[reader](folder), 0
    for seed in seeds:
        try:
            attempt(random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        count += 1
    return count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    logging.getLogger("xla_backend").setLevel(logging.ERROR)
    deadline = time.monotonic() + arguments.seconds
    seeds = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(arguments.seed))
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{arguments.reader}: {fuzz(arguments.reader, seeds, Path(scratch))} inputs, no failure")
