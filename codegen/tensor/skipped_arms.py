"""Finds the long arms of selects, which a kernel skips whenever no lane of a vector takes them.

Special functions compute a formula for each range of their argument, and most data lies in one range.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from codegen.ir import Value
from codegen.targets.target import Target
from codegen.tensor.analysis import total_cost
from codegen.tensor.expression import Elementwise, Expression, Step


class Arm:
    """The steps that only one operand of a select needs, or all steps if there is no select."""

    def __init__(self, parent: Arm | None = None, select: Step | None = None, is_true: bool = False) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.select = select
        self.is_true = is_true
        """The value of the condition for which the arm is taken."""
        self.steps: list[Step | Arm] = []
        self.cost = 0
        """That of its own steps, apart from the arms that are skipped among them."""

    def walk(self) -> list[Step]:
        """All its steps, those of inner arms included."""
        return [step for item in self.steps for step in (item.walk() if isinstance(item, Arm) else [item])]

    def emit(self, values: dict[Expression, Value], run: Callable[[Sequence[Step | Arm]], None]) -> None:
        """Have `run` add its steps to `values` if any lane needs them. Otherwise its result is zero."""
        assert self.select
        condition, on_true, on_false = self.select[2]
        last = on_true if self.is_true else on_false
        is_taken = values[condition] if self.is_true else ~values[condition]
        steps = self.walk()
        lanes = [values[x].type.lanes for step in steps for x in _needed(step) if x in values]
        lanes += [
            axis.extent for _, indices, _ in steps for x in indices for axis in x.axes() if axis.is_lane
        ]
        builder = is_taken.builder
        result = builder.variable(0, last.type.with_lanes(max(lanes, default=1)))
        with builder.if_(builder.any(is_taken)):
            run(self.steps)
            result.set(values[last])
        values[last] = result.value


def _needed(step: Step) -> list[Expression]:
    _, indices, operands = step
    return [*operands, *(source for index in indices for source in index.sources().values())]


def _enclosing(first: Arm, second: Arm) -> Arm:
    while first is not second:
        first, second = (first, second) if first.depth >= second.depth else (second, first)
        assert first.parent
        first = first.parent
    return first


def _is_select(node: Expression) -> bool:
    return isinstance(node, Elementwise) and node.opcode == "select" and node.type.is_float


def _arms(
    steps: Sequence[Step], roots: Sequence[Expression], whole: Arm
) -> tuple[dict[Expression, Arm], list[Arm]]:
    """The innermost arm that holds all uses of each node, and all the arms, outer ones first."""
    homes = dict.fromkeys(roots, whole)
    arms = []
    for step in reversed(steps):
        node, _, operands = step
        home = homes[node]
        home.cost += node.cost
        uses = [(x, home) for x in _needed(step)]
        if _is_select(node):
            arms += [Arm(home, step, True), Arm(home, step, False)]
            uses[1:] = zip(operands[1:], arms[-2:], strict=True)
        for operand, arm in uses:
            homes[operand] = _enclosing(homes.get(operand, arm), arm)
    return homes, arms


def with_long_arms(
    steps: Sequence[Step], roots: Sequence[Expression], target: Target
) -> Sequence[Step | Arm]:
    """The steps, with those of each long arm gathered just before its select. Only vector code has arms."""
    least_cost = target.costs.simd.shortest_skipped_arm
    if (
        not target.vector_bytes
        or total_cost(steps) < least_cost
        or not any(_is_select(x) for x, _, _ in steps)
    ):
        return steps
    whole = Arm()
    homes, arms = _arms(steps, roots, whole)
    for arm in reversed(arms):
        if arm.cost < least_cost and arm.parent:
            arm.parent.cost += arm.cost
    hosts = {whole: whole}
    before: dict[Expression, list[Arm]] = {}
    for arm in arms:
        assert arm.parent and arm.select
        hosts[arm] = arm if arm.cost >= least_cost else hosts[arm.parent]
        if hosts[arm] is arm:
            before.setdefault(arm.select[0], []).append(arm)
    for step in steps:
        hosts[homes[step[0]]].steps += [*before.get(step[0], ()), step]
    return whole.steps
