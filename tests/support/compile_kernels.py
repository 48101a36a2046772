"""Compiles each Triton kernel for the given compute capabilities, such as 80, without a GPU. It launches nothing."""

import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from minibert.acceleration.cuda import kernels


def compile_kernel(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **keywords):
    assembly = run(kernel, *arguments, grid=grid, warmup=True, **keywords).asm
    assert assembly["cubin"]
    print(kernel.fn.__module__, kernel.fn.__name__, re.search(r"\.target (\w+)", assembly["ptx"])[1])


def call_every_kernel():
    states = torch.ones(5, 128, dtype=torch.bfloat16, requires_grad=True)
    norm = torch.nn.LayerNorm(128)
    bounds = torch.tensor([0, 5], dtype=torch.int32)
    kernels.add_and_normalise(states, norm.bias, states, norm, 0.1).sum().backward()
    kernels.attend_short_rows(states, states, states, bounds, bounds, 5, 64, 0.1).sum().backward()
    weight = torch.ones(5, 128)
    scalar = torch.ones(())
    options = {"lr": scalar, "grad_scale": scalar, "weight_decay": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-6}
    kernels.apply_adamw_step([weight], [states], [states], [weight], [weight], [scalar], **options)


triton.JITFunction.run = compile_kernel
for capability in map(int, sys.argv[1:]):
    driver = SimpleNamespace(
        get_current_device=lambda capability=capability: capability,  # Triton caches kernels for each device
        get_current_stream=lambda _: 0,
        get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    call_every_kernel()
