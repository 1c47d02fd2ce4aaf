// The Python module: a table from the name of a custom call to its handler.
#include <nanobind/nanobind.h>

#include <exception>

#include "handlers.h"

namespace jaxkern {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

template <void (*kRun)(const Call&)>
ffi::Error guarded(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    kRun(Call(stream, operands, results, attributes));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxkern: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxkern: ") + error.what());
  }
}

template <void (*kRun)(const Call&)>
XLA_FFI_Error* entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(guarded<kRun>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

template <void (*kRun)(const Call&)>
nb::capsule capsule() {
  return nb::capsule(reinterpret_cast<void*>(&entry<kRun>));
}

}  // namespace
}  // namespace jaxkern

NB_MODULE(_ffi, module) {
  using namespace jaxkern;
  nb::dict handlers;
  handlers["dequantize"] = capsule<run_dequantize>();
  handlers["dot_product_attention"] = capsule<run_attention>();
  handlers["embedding_lookup"] = capsule<run_embedding_lookup>();
  handlers["gather_tokens"] = capsule<run_gather_tokens>();
  handlers["linear"] = capsule<run_linear>();
  handlers["linear_skip_layer_norm"] = capsule<run_linear_skip_layer_norm>();
  handlers["pack_int4"] = capsule<run_pack_int4>();
  handlers["pack_tokens"] = capsule<run_pack_tokens>();
  handlers["projected_attention"] = capsule<run_projected_attention>();
  handlers["qkv_attention"] = capsule<run_qkv_attention>();
  handlers["quantize"] = capsule<run_quantize>();
  handlers["sample_tokens"] = capsule<run_sample_tokens>();
  handlers["scatter_tokens"] = capsule<run_scatter_tokens>();
  handlers["skip_layer_norm"] = capsule<run_skip_layer_norm>();
  handlers["sort_tokens"] = capsule<run_sort_tokens>();
  module.attr("handlers") = handlers;
  module.attr("jaxlib_version") = JAXKERN_JAXLIB_VERSION;
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  });
}
