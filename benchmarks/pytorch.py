"""The encoder of `plain` in PyTorch: bfloat16, one QKV matmul, `torch.compile` and a CUDA graph."""

import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

import jaxkern as jk


@torch.compile(dynamic=False)
def _embed(ids: torch.Tensor, tables: list[Any], norm: list[Any], epsilon: float) -> torch.Tensor:
    words, positions, token_types = tables
    x = words[ids] + positions[: ids.shape[1]] + token_types[0]
    return functional.layer_norm(x, x.shape[-1:], *norm, epsilon)


@torch.compile(dynamic=False)
def _block(x: torch.Tensor, parts: list[Any], heads: int, epsilon: float) -> torch.Tensor:
    qkv, attention_out, attention_norm, mlp_in, mlp_out, mlp_norm = parts
    projected = functional.linear(x, *qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(*projected.unbind()).transpose(1, 2)
    x = x + functional.linear(attended.flatten(2), *attention_out)
    x = functional.layer_norm(x, x.shape[-1:], *attention_norm, epsilon)
    wide = functional.gelu(functional.linear(x, *mlp_in), approximate="tanh")
    x = x + functional.linear(wide, *mlp_out)
    return functional.layer_norm(x, x.shape[-1:], *mlp_norm, epsilon)


def _tensors(tree: Any) -> list[torch.Tensor]:
    arrays = (np.array(x, np.float32) for x in jax.tree.leaves(tree))
    return [torch.from_numpy(x).to("cuda", torch.bfloat16) for x in arrays]


def encoder(model: jk.models.Model, ids: np.ndarray) -> Callable[[], torch.Tensor]:
    """A compiled call of a float BERT, without padding."""
    tokens = torch.from_numpy(ids).cuda()
    tables = _tensors([model.words, model.positions, model.token_types])
    norm, first = _tensors(model.embedding_norm), model.blocks[0]
    names = "qkv", "attention_out", "attention_norm", "mlp_in", "mlp_out", "mlp_norm"
    blocks = [[_tensors(getattr(block, name)) for name in names] for block in model.blocks]

    def encode() -> torch.Tensor:
        x = _embed(tokens, tables, norm, first.epsilon)
        for parts in blocks:
            x = _block(x, parts, first.num_heads, first.epsilon)
        return x

    encode()
    return encode


def captured(encode: Callable[[], torch.Tensor]) -> tuple[Callable[[], Any], np.ndarray]:
    """A replay that `jax.block_until_ready` can wait for, and its result. The card must be idle."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = encode()

    def replay() -> Any:
        graph.replay()
        return types.SimpleNamespace(block_until_ready=torch.cuda.synchronize)

    replay()
    return replay, result.float().cpu().numpy()
