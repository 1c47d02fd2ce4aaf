// The Python module: a table from the name of a custom call to its handler.
#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "handlers.h"

namespace jaxkern {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

template <class Remaining>
std::vector<ffi::AnyBuffer> arrays(const Remaining& remaining) {
  std::vector<ffi::AnyBuffer> buffers;
  buffers.reserve(remaining.size());
  for (size_t i = 0; i < remaining.size(); ++i) {
    auto buffer = remaining.template get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "each operand and result", "must be an array");
    if constexpr (std::is_same_v<Remaining, ffi::RemainingRets>) {
      buffers.push_back(**buffer);
    } else {
      buffers.push_back(*buffer);
    }
  }
  return buffers;
}

template <void (*kRun)(const Call&)>
ffi::Error guarded(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    kRun(Call({stream}, arrays(operands), arrays(results), attributes));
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
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((handlers[kHandlers[kIndex].name.data()] = capsule<kHandlers[kIndex].run>()), ...);
  }(std::make_index_sequence<std::size(kHandlers)>{});
  module.attr("handlers") = handlers;
  module.attr("jaxlib_version") = JAXKERN_JAXLIB_VERSION;
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  });
}
