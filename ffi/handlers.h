// Each handler checks the buffers of a custom call and launches its kernel, or throws.
//
// XLA records them into CUDA graphs, so they must not synchronize, allocate or read device memory.
#pragma once

#include "common/call.h"
#include "linear/linear.h"
#include "norm/norm.h"

namespace jaxkern {

void run_attention(const Call& call);
void run_dequantize(const Call& call);
void run_embedding_lookup(const Call& call);
void run_gather_tokens(const Call& call);
void run_linear(const Call& call);
void run_linear_skip_layer_norm(const Call& call);
void run_pack_int4(const Call& call);
void run_pack_tokens(const Call& call);
void run_projected_attention(const Call& call);
void run_qkv_attention(const Call& call);
void run_quantize(const Call& call);
void run_sample_tokens(const Call& call);
void run_scatter_tokens(const Call& call);
void run_skip_layer_norm(const Call& call);
void run_sort_tokens(const Call& call);

Product read_product(const Call& call);
NormStage read_norm_stage(const Call& call, int rows, int width);

}  // namespace jaxkern
