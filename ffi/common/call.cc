#include "common/call.h"

#include <algorithm>

namespace jaxkern {
namespace {

namespace ffi = xla::ffi;

const Buffer* find(const std::vector<Buffer>& buffers, std::string_view name) {
  const auto found = std::ranges::find(buffers, name, &Buffer::name);
  return found == buffers.end() ? nullptr : &*found;
}

template <class Get>
std::vector<Buffer> name_buffers(std::string_view names, size_t count, Get get) {
  require(static_cast<size_t>(std::ranges::count(names, ',')) == count, names,
          "must name every buffer, with a comma after each");
  std::vector<Buffer> buffers;
  buffers.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(name.size() + 1);
    buffers.emplace_back(name, get(i, name));
  }
  return buffers;
}

template <class T>
T array(ffi::ErrorOr<T> buffer, std::string_view name) {
  require(buffer.has_value(), name, "must be an array");
  return *buffer;
}

void require_matrix(const Buffer& buffer, int64_t rows, int64_t width) {
  buffer.require_size(rows * width);
  require(is_float(buffer.dtype()) || is_code(buffer.dtype()), buffer.name(),
          "must hold floats or 8-bit codes");
}

}  // namespace

void require(bool condition, std::string_view name, std::string_view need) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + std::string(need));
}

void check_launch(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next launch does not report it again.
  throw std::runtime_error(std::string("the launch failed: ") + cudaGetErrorString(status));
}

DType Buffer::dtype() const {
  switch (buffer_.element_type()) {
    case ffi::F32: return DType::kF32;
    case ffi::BF16: return DType::kBF16;
    case ffi::F16: return DType::kF16;
    case ffi::S8: return DType::kI8;
    case ffi::F8E4M3FN: return DType::kF8;
    case ffi::S32: return DType::kI32;
    case ffi::PRED: return DType::kBool;
    default: throw std::invalid_argument(std::string(name_) + " has a dtype that no kernel takes");
  }
}

int Buffer::dim(int axis) const {
  const int rank = buffer_.dimensions().size();
  require(rank + axis >= 0, name_, "has too few dimensions");
  const int64_t extent = buffer_.dimensions()[rank + axis];
  require(extent <= kMaxExtent, name_, "has a dimension above 2^30");
  return extent;
}

int Buffer::count_before(int axis) const {
  const int rank = buffer_.dimensions().size();
  int64_t count = 1;
  for (int i = 0; i < rank + axis; ++i) count *= buffer_.dimensions()[i];
  require(count <= kMaxExtent, name_, "has more than 2^30 rows");
  return count;
}

void Buffer::require_size(int64_t count) const {
  if (size() == count) return;
  throw std::invalid_argument(std::string(name_) + " has " + std::to_string(size()) +
                              " elements, but needs " + std::to_string(count));
}

Call::Call(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
           ffi::Dictionary attributes)
    : stream_(stream), attributes_(attributes) {
  inputs_ = name_buffers(
      attribute<std::string_view>("operands"), operands.size(),
      [&](size_t i, auto name) { return array(operands.get<ffi::AnyBuffer>(i), name); });
  outputs_ = name_buffers(
      attribute<std::string_view>("results"), results.size(),
      [&](size_t i, auto name) { return *array(results.get<ffi::AnyBuffer>(i), name); });
}

bool Call::has_input(std::string_view name) const { return find(inputs_, name); }

bool Call::has_output(std::string_view name) const { return find(outputs_, name); }

const Buffer& Call::input(std::string_view name) const {
  require(has_input(name), name, "is a missing operand");
  return *find(inputs_, name);
}

const Buffer& Call::output(std::string_view name) const {
  require(has_output(name), name, "is a missing result");
  return *find(outputs_, name);
}

Source Call::source(const std::string& name, int64_t rows, int64_t width) const {
  const Buffer& values = input(name);
  require_matrix(values, rows, width);
  Source source{values.data(), values.dtype()};
  if (is_code(source.dtype)) {
    const Buffer& scale = input(name + "_scale");
    source.scale_per_row = scale.size() != 1;
    source.scale = scale.as<float>(source.scale_per_row ? rows : 1);
  }
  return source;
}

Sink Call::sink(const std::string& name, int64_t rows, int64_t width) const {
  const Buffer& values = output(name);
  require_matrix(values, rows, width);
  Sink sink{values.data(), values.dtype()};
  if (!is_code(sink.dtype)) return sink;
  const std::string scale = name + "_scale";
  if (has_output(scale)) {
    sink.measured_scale = output(scale).as<float>(rows);
  } else {
    sink.static_scale = input(scale).as<float>(1);
  }
  return sink;
}

Source Call::optional_vector(const std::string& name, int64_t width) const {
  if (!has_input(name)) return {};
  require(is_float(input(name).dtype()), name, "must hold floats");
  return source(name, 1, width);
}

const int32_t* Call::optional_ints(std::string_view name, int64_t count) const {
  return has_input(name) ? input(name).as<int32_t>(count) : nullptr;
}

RealRows Call::real_rows(const Buffer& x) const {
  if (!has_input("lengths")) return {};
  return {optional_ints("lengths", x.count_before(-2)), x.dim(-2)};
}

}  // namespace jaxkern
