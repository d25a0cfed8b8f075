"""For tests of the passes that read and write parts of arrays."""

import jax.numpy as jnp
import numpy as np

from codegen.targets.costs import CPU_COSTS
from tests.support.programs import module_of, run
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Compute, Copy, While, all_steps
from xla_backend.hlo import traits
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.standard import simplification_passes

EAGER_COSTS = CPU_COSTS.passes._replace(
    least_spared_elements=2, sparse_divisor=2, gathered_element_work=1, gathered_product_work=1
)
"""With these, small arrays are treated as large ones are."""


def simplified(function, *arguments, costs=EAGER_COSTS):
    """The entry after simplifying, which must keep the values."""
    before = CallInliner().run(module_of(function, *arguments))
    after = Pipeline(simplification_passes(costs), verify=True).run(before)
    for got, expected in zip(run(after, *arguments), run(before, *arguments), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    return after.entry


def largest_work_in_loops(module):
    """The most elements that one step of a loop of an optimised module writes or folds."""
    loops = (x for x in all_steps(assign_buffers(module).steps) if isinstance(x, While))
    counts = [0]
    for step in (x for loop in loops for x in all_steps([*loop.condition, *loop.body])):
        if isinstance(step, Copy):
            counts.append(step.source.shape.element_count)
        elif isinstance(step, Compute) and step.instruction.opcode != "fusion":
            counts += [x.shape.element_count for x in step.instruction.operands]
        elif isinstance(step, Compute):
            hero = traits.hero_of(step.instruction)
            arrays = [*step.instruction.computations[0].results, *(hero.operands if hero else ())]
            if hero and traits.in_place_operands(hero):
                # A scatter of a broadcast corrects shares of a gradient, and skips those that need nothing.
                is_correction = hero.opcode == "scatter" and "select" in hero.computations[0].opcodes
                arrays = [] if is_correction else [traits.new_values(hero)]
            counts += [x.shape.element_count for x in arrays]
    return max(counts)


def indices(random, count, dtype=np.int32):
    """Some repeat, and some lie outside any small array."""
    extremes = [jnp.iinfo(dtype).min, jnp.iinfo(dtype).max]
    return np.where(
        random.random(count) < 0.1, random.choice(extremes), random.integers(-2, 8, count)
    ).astype(dtype)
