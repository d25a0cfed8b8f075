"""Programs in bf16 and int8 with odd sizes and several layouts, each with a twin in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORKLOADS, TWINS = {}, {}
rng = np.random.default_rng(3)


def workload(group):
    return lambda build: WORKLOADS.setdefault(build.__name__, (group, build))


def twin(name):
    """Its builder takes the module torch and a wrapper, which is torch.compile or does nothing."""
    return lambda build: TWINS.setdefault(name, build)


def normal(*shape, scale=1.0):
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)


def codes(*shape):
    return rng.integers(-127, 128, shape, np.int8)


def requantised(sums):
    return jnp.clip(sums >> 11, -127, 127).astype(np.int8)


@workload("int8")
def odd_int8_layers(big):
    def layers(ws, x):
        for w in ws:
            x = requantised(lax.dot(x, w, preferred_element_type=np.int32))
        return x

    return layers, ([codes(763, 1001), codes(1001, 517), codes(517, 763)], codes(8191 if big else 333, 763))


@twin("odd_int8_layers")
def _(torch, wrap):
    def layers(ws, x):
        for w in ws:
            x = (torch._int_mm(x, w) >> 11).clamp(-127, 127).to(torch.int8)
        return x

    return wrap(layers)


@workload("int8")
def int8_convolutions_nchw(big):
    def layers(ws, x):
        for w in ws:
            x = requantised(lax.conv_general_dilated(x, w, (1, 1), "SAME", preferred_element_type=np.int32))
        return x

    ws = [codes(90, 50, 3, 3), codes(130, 90, 3, 3), codes(50, 130, 1, 1)]
    return layers, (ws, codes(64 if big else 2, 50, 37, 29))


@twin("int8_convolutions_nchw")
def _(torch, wrap):
    def layers(ws, x):
        for w in ws:
            sums = torch.nn.functional.conv2d(x.float(), w.float(), padding="same")  # Exact at these sizes.
            x = (sums.to(torch.int32) >> 11).clamp(-127, 127).to(torch.int8)
        return x

    return wrap(layers)


@workload("bf16")
def odd_bf16_heads(big):
    def project(x, w, u):
        return jnp.einsum("bhtk,hdk->btd", jnp.tanh(jnp.einsum("btd,dhk->bhtk", x, w)), u)

    return project, (normal(64 if big else 3, 197, 602), normal(602, 7, 90, scale=0.04), normal(7, 602, 90))


@twin("odd_bf16_heads")
def _(torch, wrap):
    return wrap(lambda x, w, u: torch.einsum("bhtk,hdk->btd", torch.einsum("btd,dhk->bhtk", x, w).tanh(), u))


@workload("bf16")
def bf16_convolutions_nchw_train(big):
    def loss(ws, x):
        for w, stride in zip(ws, (1, 2, 1), strict=True):
            x = jnp.tanh(lax.conv_general_dilated(x, w, (stride, stride), [(1, 1)] * 2))
        return (x.astype(np.float32) ** 2).mean()

    ws = [normal(*sizes, 3, 3, scale=0.04) for sizes in ((70, 35), (100, 70), (60, 100))]
    return jax.grad(loss), (ws, normal(128 if big else 4, 35, 31, 27))


@twin("bf16_convolutions_nchw_train")
def _(torch, wrap):
    @wrap
    def loss(ws, x):
        for w, stride in zip(ws, (1, 2, 1), strict=True):
            x = torch.nn.functional.conv2d(x, w, stride=stride, padding=1).tanh()
        return (x.float() ** 2).mean()

    return lambda ws, x: torch.autograd.grad(loss([w.requires_grad_() for w in ws], x), ws)
