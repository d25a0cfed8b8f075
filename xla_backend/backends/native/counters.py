"""The memory in which a profiled program counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from codegen.simd.probes import FIRST_SITE, MOST_EVENTS
from xla_backend.runtime.timings import Site, Timings


class Counters:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._words = np.zeros(FIRST_SITE + 2 * len(sites), np.int64)
        self.address = self._words.ctypes.data

    def read(self, reset: bool) -> Timings:
        calls, nanoseconds = self._words[FIRST_SITE:].reshape(-1, 2).T
        events = self._words[1:FIRST_SITE].reshape(MOST_EVENTS, 3)[: self._words[0]].tolist()
        timings = Timings(
            sites=self._sites,
            calls=calls.tolist(),
            seconds=(nanoseconds / 1e9).tolist(),
            events=[(site, start / 1e9, end / 1e9) for site, start, end in events],
        )
        if reset:
            self._words[:] = 0
        return timings
