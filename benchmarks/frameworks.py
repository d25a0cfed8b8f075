"""What compare.py needs of JAX and of PyTorch: to move arrays, to build a workload, and to wait for it."""

import timeit

import jax
import ml_dtypes
import numpy as np


class OnJax:
    put = staticmethod(lambda tree: jax.block_until_ready(jax.device_put(tree)))
    wait = staticmethod(jax.block_until_ready)
    fetch = staticmethod(np.asarray)

    def __init__(self, platform):
        assert jax.devices()[0] == jax.devices(platform)[0], "JAX chose another platform"
        is_ours = "xla-backend" in jax.devices()[0].client.platform_version
        assert is_ours == platform.startswith("xb_"), "another backend answers to this name"
        self.first_element = jax.jit(lambda x: x.ravel()[:1])
        jax.jit(lambda x: x - 1)(np.float32(0)).block_until_ready()

    def builder(self, function, twin, inputs):
        if getattr(function, "is_eager", False):
            return lambda: function
        return jax.jit(function).lower(*inputs).compile


class OnTorch:
    """It runs a workload's twin, eagerly or through `torch.compile`, whichever is faster."""

    def __init__(self, device):
        import torch

        self.torch = torch
        self.device = device

    def first_element(self, x):
        return x.ravel()[:1]

    def put(self, tree):
        def tensor(x):
            if x.dtype == ml_dtypes.bfloat16:
                return self.torch.tensor(x.view(np.int16), device=self.device).view(self.torch.bfloat16)
            return self.torch.tensor(x, device=self.device)

        return self.wait(jax.tree.map(tensor, tree))

    def fetch(self, x):
        x = x.detach().cpu().contiguous()
        if x.dtype == self.torch.bfloat16:
            return x.view(self.torch.int16).numpy().view(ml_dtypes.bfloat16)
        return x.numpy()

    def wait(self, tree):
        if self.device == "cuda":
            self.torch.cuda.synchronize()
        return tree

    def builder(self, function, twin, inputs):
        def seconds(candidate):
            return min(timeit.repeat(lambda: self.wait(candidate(*inputs)), number=1, repeat=6))

        wrappers = self.torch.compile, lambda eager: eager
        return lambda: min((twin(self.torch, wrap) for wrap in wrappers), key=seconds)
