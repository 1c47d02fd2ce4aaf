"""Attention at other lengths, head sizes and batch sizes than those it was tuned for."""

from collections.abc import Iterator

from benchmarks.attention import attention, multihead
from benchmarks.harness import Case, normal


def cases() -> Iterator[Case]:
    for batch, length in ((1024, 7), (256, 77), (128, 200), (8, 2000)):
        for heads, head_dim in ((12, 32), (12, 64), (8, 80), (4, 256)):
            yield attention((batch, length, heads, head_dim))
        yield attention((1, length, 12, 64))
    for head_dim in (32, 80, 256):
        yield attention((1, 200, 8, head_dim))
    yield attention((1, 512, 12, 64))
    yield attention((1, 2000, 8, 256), ", causal", is_causal=True)
    yield attention((64, 197, 12, 64), ", bias [1,N,S,S]", normal(3, 1, 12, 197, 197))
    yield attention((8, 2000, 8, 128), ", bias [1,N,S,S]", normal(3, 1, 8, 2000, 2000))
    yield attention(
        (4, 4096, 12, 64), ", window of 256", is_causal=True, local_window_size=(255, 0)
    )
    yield attention((1, 32768, 1, 64), ", mask [B,1,1,S]", normal(3, 1, 1, 1, 32768) > -1)
    for batch in (1, 32):
        for heads, key_heads, head_dim in ((12, 12, 64), (16, 16, 128), (32, 8, 128)):
            keys = (batch, 4096, key_heads, head_dim)
            yield attention(
                (batch, 1, heads, head_dim), f", 4096 keys in {key_heads} heads", keys=keys
            )
    yield multihead("float8", 1024, 32, 12, 32)
    yield multihead("float8", 100, 100, 16, 64)
    yield multihead("float8", 1, 128, 12, 64)
