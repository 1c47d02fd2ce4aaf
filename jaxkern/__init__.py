"""Low-precision transformers for JAX, on CUDA kernels."""

import pkgutil

# Run from a checkout, this folder would otherwise hide the kernels of an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxkern import interop, models
from jaxkern.block import Block, Dense, Norm
from jaxkern.chains import chain
from jaxkern.dispatch import plan_for
from jaxkern.explanation import Explanation, Step, explain
from jaxkern.extension import export_checks
from jaxkern.fake import FakeBlock
from jaxkern.flax_nnx import flax_attention
from jaxkern.formats import Format
from jaxkern.ops.attention import dot_product_attention
from jaxkern.ops.embedding import embedding_lookup
from jaxkern.ops.linear import linear
from jaxkern.ops.linear_norm import linear_skip_layer_norm
from jaxkern.ops.multihead import multihead_attention
from jaxkern.ops.norm import layer_norm, skip_layer_norm
from jaxkern.ops.packing import Packing, pack_tokens
from jaxkern.ops.quantize import dequantize, fake_quantize, quantize
from jaxkern.ops.sampling import sample_tokens, sort_tokens
from jaxkern.ops.tokens import gather_tokens, scatter_tokens
from jaxkern.qarray import QArray
from jaxkern.quantizing import quantize_blocks
from jaxkern.recipes import Recipe
from jaxkern.stack import transformer_block, transformer_stack
from jaxkern.stacked import StackedBlocks
from jaxkern.token_drop import keep_schedule, with_token_drop

__all__ = [
    "Block",
    "Dense",
    "Explanation",
    "FakeBlock",
    "Format",
    "Norm",
    "Packing",
    "QArray",
    "Recipe",
    "StackedBlocks",
    "Step",
    "chain",
    "dequantize",
    "dot_product_attention",
    "embedding_lookup",
    "explain",
    "export_checks",
    "fake_quantize",
    "flax_attention",
    "gather_tokens",
    "interop",
    "keep_schedule",
    "layer_norm",
    "linear",
    "linear_skip_layer_norm",
    "models",
    "multihead_attention",
    "pack_tokens",
    "plan_for",
    "quantize",
    "quantize_blocks",
    "sample_tokens",
    "scatter_tokens",
    "skip_layer_norm",
    "sort_tokens",
    "transformer_block",
    "transformer_stack",
    "with_token_drop",
]
