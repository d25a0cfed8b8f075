"""Cost records other than the built-in ones."""

import dataclasses

from xla_backend.runtime.device import Device


def scaled(section, factor):
    """A section with every whole number scaled by a power of two, so that powers of two stay so."""

    def scale(value):
        if isinstance(value, tuple):
            return tuple(map(scale, value))
        return max(1, int(value * factor)) if isinstance(value, int) else value

    return type(section)(*map(scale, section))


def with_pass_costs(target, **changes):
    costs = dataclasses.replace(target.costs, passes=target.costs.passes._replace(**changes))
    return dataclasses.replace(target, costs=costs)


def with_step_costs(target, **changes):
    costs = dataclasses.replace(target.costs, steps=target.costs.steps._replace(**changes))
    return dataclasses.replace(target, costs=costs)


def folding_all_pairs(target, **changes):
    """The target, for which no array over pairs is too small to be folded, or to be shared out in parts."""
    eager = dict.fromkeys(("fewest_pairs", "shortest_folded_side", "shortest_streamed_side"), 2)
    eager |= {"pair_storing": 10**6, "fewest_part_blocks": 2, "fewest_crossed_blocks": 1}
    return with_pass_costs(target, **eager | changes)


def storing_all_pairs(target):
    return with_pass_costs(target, fewest_pairs=1 << 62)


def retuned(device, change):
    """A device that takes kernels, whose grid is passed through a function such as those above."""

    class Retuned(type(device.compiler)):
        def schedule_target(self, executor):
            return change(super().schedule_target(executor))

    other = Device(device.platform, device.executor, Retuned(), device.transfers)
    other.stream = device.stream
    return other
