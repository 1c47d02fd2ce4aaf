// Runs several handlers as one custom call, so that each kernel can start as the last one ends.
//
// jaxkern/linker.py is the other side. The attribute `step0` holds the first step's attributes,
// with `handler` and `backwards`, and so on. `buffers` lists each step's operands and then its
// results, each as: the chain's buffer that it lies in, its offset there, its dtype, its rank, its
// shape.
#include <algorithm>
#include <deque>

#include "handlers.h"

namespace jaxkern {
namespace {

namespace ffi = xla::ffi;

class BufferList {
 public:
  explicit BufferList(const Call& chain) : chain_(chain) {
    const auto list = chain.attribute<ffi::Span<const int64_t>>("buffers");
    rest_ = {list.begin(), list.size()};
  }

  // One for each name. They stay valid as long as this does.
  std::vector<ffi::AnyBuffer> take(std::string_view names, bool are_written) {
    std::vector<ffi::AnyBuffer> buffers;
    for (auto left = std::ranges::count(names, ','); left > 0; --left) {
      buffers.push_back(take_one(are_written));
    }
    return buffers;
  }

 private:
  std::span<const int64_t> numbers(uint64_t count) {
    require(count <= rest_.size(), "buffers", "must describe every buffer of every step");
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }

  ffi::AnyBuffer take_one(bool is_written) {
    const auto head = numbers(4), shape = numbers(head[3]);
    const uint64_t index = head[0], offset = head[1], inputs = chain_.inputs().size();
    require(index < inputs + chain_.outputs().size() && (!is_written || index >= inputs), "buffers",
            "must lie in the chain's buffers, and be written only in its results");
    const Buffer& whole =
        index < inputs ? chain_.inputs()[index] : chain_.outputs()[index - inputs];
    double elements = 1;  // It cannot overflow.
    for (const int64_t extent : shape) elements *= static_cast<uint64_t>(extent);

    const ffi::AnyBuffer part(&described_.emplace_back(XLA_FFI_Buffer{
        .struct_size = XLA_FFI_Buffer_STRUCT_SIZE,
        .dtype = static_cast<XLA_FFI_DataType>(head[2]),
        .data = static_cast<char*>(whole.data()) + offset,
        .rank = head[3],
        .dims = const_cast<int64_t*>(shape.data()),
    }));
    require(offset <= whole.bytes() && elements <= 2. * whole.bytes() &&
                Buffer("buffers", part).bytes() <= whole.bytes() - offset,
            "buffers", "must not reach beyond the chain's");
    return part;
  }

  const Call& chain_;
  std::span<const int64_t> rest_;
  std::deque<XLA_FFI_Buffer> described_;
};

bool can_overlap() {
  int major = 0;
  check_launch(ask_card(major, cudaDevAttrComputeCapabilityMajor));
  return major >= 9;
}

template <class T>
T of_step(const ffi::Dictionary& step, std::string_view name) {
  const auto value = step.get<T>(name);
  require(value.has_value(), name, "is missing from a step");
  return *value;
}

}  // namespace

void run_chain(const Call& call) {
  Stream stream{call.stream(), can_overlap()};
  BufferList list(call);
  for (int64_t i = 0; i < call.attribute<int64_t>("steps"); ++i) {
    const auto step = call.attribute<ffi::Dictionary>("step" + std::to_string(i));
    const auto text = [&](std::string_view name) { return of_step<std::string_view>(step, name); };
    const auto handler = std::ranges::find(kHandlers, text("handler"), &Handler::name);
    require(handler != std::end(kHandlers), "handler", "is unknown");
    const auto operands = list.take(text("operands"), false);
    const auto results = list.take(text("results"), true);
    stream.backwards = of_step<bool>(step, "backwards");
    handler->run(Call(stream, operands, results, step));
  }
}

}  // namespace jaxkern
