"""What a process starts on import, and what it can hand to another."""

import os
import subprocess
import sys


def test_importing_and_tracing_start_no_backend():
    # This setting is refused once a backend has started.
    program = """
import jax, jaxkern
x, gamma = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 8), (8,)])
jax.eval_shape(jaxkern.linear_skip_layer_norm, x, x, x, gamma)
jax.config.update("jax_num_cpu_devices", 3)
print("set")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set\n"


def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path):
    program = """
import hashlib, jax, jaxkern, numpy
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
block = jaxkern.Block.init(jax.random.key(0), 64, 2, 128).quantize("int8")
arguments = [block] * 2, numpy.ones((4, 128, 64), "float32"), numpy.arange(4)
f = jax.jit(lambda blocks, x, lengths: jaxkern.transformer_stack(blocks, x, lengths=lengths))
events.clear()
f(*arguments).block_until_ready()
for_cuda = f.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
print(events.count("/jax/compilation_cache/cache_hits"), hashlib.sha256(for_cuda.encode()).digest())
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | cache | {"PYTHONHASHSEED": seed}
        ).split(maxsplit=1)
        for seed in "12"
    )
    assert (first[0], second[0]) == (b"0", b"1")
    assert first[1] == second[1]
