"""XLA's GPU compiler, told of a card that is absent. JAX has no public way to hand it StableHLO."""

import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax._src.compiler import get_compile_options
from jax._src.interpreters.mlir import make_ir_context
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental.topologies import get_topology_desc

from benchmarks.h100.traffic import Module

jax.config.update("jax_platforms", "cpu")

# The SXM5 card with 80 GB.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
TARGET = 'platform_name: "CUDA" dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{}}}'


class Cost(NamedTuple):
    peak: int  # bytes, beside the arguments and the results
    moved: int
    cudnn_calls: int
    seconds: float


def cost(file: Path) -> Cost:
    """Of the program in `file`. The optimized one is written beside it."""
    jax.devices()  # This loads the plugins.
    target = TARGET.format(" ".join(f"{name}: {value}" for name, value in DEVICE.items()))
    cards = get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    options, start = get_compile_options(1, 1, np.array([cards])), time.perf_counter()
    with make_ir_context():
        program = ir.Module.parse(file.read_text(encoding="utf-8"))
        executable = cards[0].client.compile(program, xla_client.DeviceList(tuple(cards)), options)
    seconds, text = time.perf_counter() - start, executable.hlo_modules()[0].to_string()
    file.with_suffix(".hlo").write_text(text, encoding="utf-8")
    peak = executable.get_compiled_memory_stats().temp_size_in_bytes
    calls = text.count('custom_call_target="__cudnn$fmha')
    return Cost(peak, Module(text).bytes_moved(), calls, seconds)
