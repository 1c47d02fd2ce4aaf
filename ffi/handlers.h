// Each handler checks the buffers of a custom call and launches its kernel, or throws.
//
// XLA records them into CUDA graphs, so they must not synchronize, allocate or read device memory.
#pragma once

#include "common/call.h"
#include "linear/linear.h"
#include "norm/norm.h"

namespace jaxkern {

void run_activation_backward(const Call& call);
void run_attention(const Call& call);
void run_attention_backward(const Call& call);
void run_chain(const Call& call);
void run_dequantize(const Call& call);
void run_embedding_lookup(const Call& call);
void run_gather_tokens(const Call& call);
void run_linear(const Call& call);
void run_linear_skip_layer_norm(const Call& call);
void run_norm_backward(const Call& call);
void run_pack_int4(const Call& call);
void run_pack_tokens(const Call& call);
void run_projected_attention(const Call& call);
void run_qkv_attention(const Call& call);
void run_quantize(const Call& call);
void run_sample_tokens(const Call& call);
void run_scatter_tokens(const Call& call);
void run_skip_layer_norm(const Call& call);
void run_sort_tokens(const Call& call);
void run_sum_rows(const Call& call);
void run_weight_only_linear(const Call& call);

struct Handler {
  std::string_view name;  // Its custom call is jaxkern_<name>.
  void (*run)(const Call&);
};

inline constexpr Handler kHandlers[] = {
    {"activation_backward", run_activation_backward},
    {"attention_backward", run_attention_backward},
    {"chain", run_chain},
    {"dequantize", run_dequantize},
    {"dot_product_attention", run_attention},
    {"embedding_lookup", run_embedding_lookup},
    {"gather_tokens", run_gather_tokens},
    {"linear", run_linear},
    {"linear_skip_layer_norm", run_linear_skip_layer_norm},
    {"norm_backward", run_norm_backward},
    {"pack_int4", run_pack_int4},
    {"pack_tokens", run_pack_tokens},
    {"projected_attention", run_projected_attention},
    {"qkv_attention", run_qkv_attention},
    {"quantize", run_quantize},
    {"sample_tokens", run_sample_tokens},
    {"scatter_tokens", run_scatter_tokens},
    {"skip_layer_norm", run_skip_layer_norm},
    {"sort_tokens", run_sort_tokens},
    {"sum_rows", run_sum_rows},
    {"weight_only_linear", run_weight_only_linear},
};

Product read_product(const Call& call);
NormStage read_norm_stage(const Call& call, int rows, int width);

}  // namespace jaxkern
