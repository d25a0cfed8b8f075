"""A controller with state, as firmware for a Cortex-M4: an observer, an integrator and a soft limit.

    JAX_PLATFORMS=xb_cpu python examples/firmware/controller.py [OUTPUT_FOLDER]

JAX simulates it steering a mass on a spring. The firmware gets the same readings, and must give the same
commands.
"""

import board
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xla_backend as xb

STEPS = 10_000
PERIOD = 0.01
DYNAMICS = np.float32([[1, PERIOD], [-2 * PERIOD, 1 - 0.5 * PERIOD]])
FORCE = np.float32([0, PERIOD])
OBSERVER_GAIN = np.float32([0.3, 2.0])
FEEDBACK_GAIN = np.float32([20, 7])


def init(reading):
    """A reading is the measured position and the wanted one."""
    return {"estimate": jnp.array([reading[0], 0]), "integral": jnp.float32(0)}


def step(state, reading):
    position, goal = reading
    estimate = state["estimate"] + OBSERVER_GAIN * (position - state["estimate"][0])
    integral = 0.999 * state["integral"] + PERIOD * (goal - position)
    command = 10 * jnp.tanh((FEEDBACK_GAIN @ (jnp.array([goal, 0]) - estimate) + 15 * integral) / 10)
    return {"estimate": DYNAMICS @ estimate + FORCE * command, "integral": integral}, command


@jax.jit
def simulate(noise, goals):
    def advance(carry, given):
        plant, state = carry
        reading = jnp.array([plant[0] + given[0], given[1]])
        state, command = step(state, reading)
        return (DYNAMICS @ plant + FORCE * command, state), (reading, command)

    return lax.scan(advance, (jnp.zeros(2), init(jnp.array([noise[0], goals[0]]))), (noise, goals))[1]


def main(folder):
    generator = np.random.default_rng(0)
    noise, goals = generator.normal(0, 0.01, STEPS), generator.uniform(-1, 1, 20).repeat(STEPS // 20)
    readings, expected = map(np.asarray, simulate(np.float32(noise), np.float32(goals)))

    functions = {
        "init": (init, readings[0]),
        "step": (jax.jit(step, donate_argnums=0), jax.eval_shape(init, readings[0]), readings[0]),
    }
    options = xb.AotCompilationOptions(
        triple=board.CORTEX_M4.triple, name="controller", ram_limit=board.RAM_BYTES
    )
    firmware = xb.compile_ahead_of_time(functions, options=options)
    firmware.write(folder)
    output, touched = board.run_on_board(
        board.CORTEX_M4, folder, "controller", readings.tobytes(), firmware.stack_bytes
    )
    commands = np.frombuffer(output, "<f4")
    print(f"{firmware}\npainted stack, with main's frame: {touched} bytes")
    print(f"steps {len(commands)}, difference from JAX {np.abs(commands - expected).max():.1e}")


if __name__ == "__main__":
    main(board.output_folder(__doc__, "build/controller"))
