from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp

import jaxkern as jk
from benchmarks import obvious
from benchmarks.harness import Case, normal


def cases() -> Iterator[Case]:
    int8, int4 = partial(jk.Format, jnp.int8), partial(jk.Format, jnp.int4)
    for rows, width, fmt in (
        (16384, 4096, int8()),
        (16384, 4096, int8(group_size=128)),
        (16384, 4096, int4(group_size=32, symmetric=False)),
        (8192, 4800, int8(group_size=96)),
        (8192, 3000, int4(group_size=100)),
        (8192, 4095, int8(group_size=3)),
        (5000, 1001, int8()),
        (500, 50257, int8()),
        (128, 768, int8()),
    ):
        name = f"{rows}x{width}, {'' if fmt.symmetric else 'asymmetric '}{fmt.dtype}"
        name += f", groups of {fmt.group_size}" if fmt.group_size else ""
        x = normal(0, rows, width)
        yield Case(
            f"quantize {name}",
            partial(jk.quantize, fmt=fmt),
            (x,),
            partial(obvious.quantize, fmt=fmt),
        )
        op = partial(jk.dequantize, dtype=jnp.bfloat16)
        yield Case(f"dequantize {name}", op, (jk.quantize(x, fmt),), obvious.dequantize)

    fmt = int8(group_size=128)
    name = "fake_quantize 16384x4096, int8, groups of 128"
    op, baseline = (partial(each.fake_quantize, fmt=fmt) for each in (jk, obvious))
    yield Case(name, op, (normal(0, 16384, 4096),), baseline)
