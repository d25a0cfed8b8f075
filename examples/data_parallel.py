"""Trains a small regression with each batch split over all devices of all processes.

JAX_PLATFORMS=xb_cpu python examples/data_parallel.py
JAX_PLATFORMS=xb_cpu mpiexec -n 2 python examples/data_parallel.py --coordinator 127.0.0.1:7463

Both print the same losses, up to rounding. It is plain JAX, and names no backend.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.experimental import multihost_utils

BATCH, FEATURES, WIDTH = 64, 8, 128
LEARNING_RATE = 0.02


def join_processes(coordinator):
    """MPI has numbered the processes already. The first one listens at the coordinator's address."""
    from mpi4py import MPI

    # JAX's own cpu backend starts too, and needs no connections of its own.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        coordinator,
        MPI.COMM_WORLD.size,
        MPI.COMM_WORLD.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def own_part_of_batch(step):
    x = np.random.default_rng(step).standard_normal((BATCH, FEATURES), np.float32)
    y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    return [np.split(array, jax.process_count())[jax.process_index()] for array in (x, y)]


def initial_weights(seed):
    generator = np.random.default_rng(seed)
    shapes = (FEATURES, WIDTH), (WIDTH, 1)
    return [generator.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]


def train_step(weights, x, y):
    def mean_loss(weights):
        return jax.lax.pmean(jnp.mean((jax.nn.relu(x @ weights[0]) @ weights[1] - y) ** 2), "data")

    loss, gradients = jax.value_and_grad(mean_loss)(weights)
    return jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients), loss


def train(steps):
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (P(), P("data")))
    sharded_step = jax.shard_map(train_step, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    run_step = jax.jit(sharded_step, donate_argnums=0)
    # Every process starts from the first one's weights.
    weights = multihost_utils.broadcast_one_to_all(initial_weights(seed=jax.process_index()))
    weights = [jax.make_array_from_process_local_data(whole, weight) for weight in weights]
    for step in range(steps):
        batch = [jax.make_array_from_process_local_data(split, part) for part in own_part_of_batch(step)]
        weights, loss = run_step(weights, *batch)
        if step % 20 == 0 and jax.process_index() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coordinator", help="HOST:PORT on the machine of MPI's first rank")
    parser.add_argument("--steps", type=int, default=101)
    arguments = parser.parse_args()
    if arguments.coordinator:
        join_processes(arguments.coordinator)
    train(arguments.steps)


if __name__ == "__main__":
    main()
