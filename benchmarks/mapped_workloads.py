"""Many small problems under vmap, for compare.py --workloads. Each comes in three sizes of batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORKLOADS = {}
rng = np.random.default_rng(5)


def workload(build):
    for batch in (50, 500, 4096):
        WORKLOADS[f"{build.__name__}_{batch}"] = "mapped", functools.partial(lambda n, big: build(n), batch)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def quaternion_product(p, q):
    vector = p[0] * q[1:] + q[0] * p[1:] + jnp.cross(p[1:], q[1:])
    return jnp.concatenate([(p[0] * q[0] - p[1:] @ q[1:])[None], vector])


def spin(state, inertia):
    attitude, rate = state
    rate += 0.01 * jnp.cross(inertia * rate, rate) / inertia
    attitude += 0.005 * quaternion_product(attitude, jnp.pad(rate, (1, 0)))
    return attitude / jnp.linalg.norm(attitude), rate


@workload
def spinning_tops(batch):
    def roll(attitude, rate, inertia):
        return lax.fori_loop(0, 50, lambda _, state: spin(state, inertia), (attitude, rate))

    return jax.vmap(roll), (normal(batch, 4), normal(batch, 3), 1 + abs(normal(batch, 3)))


@workload
def arm_jacobians(batch):
    def hand(angles):
        pose = jnp.eye(4)
        for joint, angle in enumerate(angles):
            c, s = jnp.cos(angle), jnp.sin(angle)
            link = jnp.array([[c, -s, 0, 1], [s, c, 0, 0], [0, 0, 1, 0.1], [0, 0, 0, 1]])
            pose = pose @ jnp.roll(link[:3], joint, 0).at[:, :3].multiply(0.9)[jnp.array([0, 1, 2, 0])]
        return pose[:3, 3]

    return jax.vmap(jax.jacfwd(hand)), (normal(batch, 6),)


@workload
def trackers(batch):
    def track(motion, sightings):
        def step(state, seen):
            mean, covariance = motion @ state[0], motion @ state[1] @ motion.T + 0.1 * jnp.eye(4)
            gain = covariance[:, :2] @ jnp.linalg.inv(covariance[:2, :2] + jnp.eye(2))
            mean += gain @ (seen - mean[:2])
            return (mean, covariance - gain @ covariance[:2]), mean

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), sightings)[1]

    return jax.vmap(track), (normal(batch, 4, 4) / 3, normal(batch, 20, 2))


@workload
def small_boards(batch):
    def play(board):
        def step(_, board):
            shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
            around = sum(jnp.roll(board, shift, (0, 1)) for shift in shifts)
            return ((around == 3) | (board == 1) & (around == 2)).astype(board.dtype)

        return lax.fori_loop(0, 20, step, board)

    return jax.vmap(play), (rng.integers(0, 2, (batch, 10, 10), np.int32),)


@workload
def spring_energy_gradients(batch):
    ends = rng.integers(0, 12, (2, 30))

    def energy(points):
        return ((jnp.sqrt(((points[ends[0]] - points[ends[1]]) ** 2).sum(1) + 0.1) - 1) ** 2).sum()

    def relax(points):
        return lax.fori_loop(0, 10, lambda _, x: x - 0.01 * jax.grad(energy)(x), points)

    return jax.vmap(relax), (normal(batch, 12, 3),)


@workload
def policies_in_mazes(batch):
    def walk(maze, weights):
        def step(place, _):
            view = lax.dynamic_slice(maze, place, (3, 3)).ravel()
            move = jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])[jnp.argmax(view @ weights)]
            return jnp.clip(place + move, 0, 9), view[4]

        return lax.scan(step, jnp.array([5, 5]), length=40)

    return jax.vmap(walk, (0, None)), (normal(batch, 12, 12), normal(9, 4))
