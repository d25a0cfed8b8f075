"""Runs the firmware examples as their user would."""

import re

from tests.support.aot.machines import tool
from tests.support.repository import ROOT
from tests.support.xb_cpu_process import run_on_xb_cpu

FIRMWARE = ROOT / "examples" / "firmware"


def run(name, folder):
    """The numbers in the example's output, by the word before each."""
    for needed in ("cc", "clang", "ld.lld", "qemu-system-arm"):
        tool(needed)
    figures = {}
    for word, number in re.findall(r"(\w+):? +(\d[\d.e+-]*)", run_on_xb_cpu(FIRMWARE / name, folder)):
        figures.setdefault(word, []).append(float(number))
    return figures


def check_memory(figures):
    (code,), (ram,), (stack,), (painted,) = (figures[word] for word in ("code", "RAM", "stack", "frame"))
    assert code < 16 << 10 and ram < 32 << 10
    # Painting also finds the frame of main, with its arrays of pointers.
    assert stack <= painted <= stack + 96


def test_digits(tmp_path):
    figures = run("digits.py", tmp_path)
    check_memory(figures)
    assert len(figures["accuracy"]) == 2 and min(figures["accuracy"]) > 95
    assert max(figures["JAX"]) < 1e-5


def test_controller(tmp_path):
    figures = run("controller.py", tmp_path)
    check_memory(figures)
    assert figures["steps"] == [10_000] and figures["JAX"][0] < 1e-4


def test_keywords(tmp_path):
    figures = run("keywords.py", tmp_path)
    assert figures["NumPy"] == [0, 0] and max(figures["RAM"]) <= 24_000
    assert all(abs(count - 1_000_000) < 100 for count in figures["as"])
    on_m4, on_m55 = figures["spectrogram"]
    assert 1_000_000 < on_m4 <= 8_000_000 and 200_000 < on_m55 <= 1_700_000
