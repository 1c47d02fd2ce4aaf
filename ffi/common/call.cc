#include "common/call.h"

#include <algorithm>

namespace jaxkern {
namespace {

namespace ffi = xla::ffi;

const Buffer* find(const std::vector<Buffer>& buffers, std::string_view name) {
  const auto found = std::ranges::find(buffers, name, &Buffer::name);
  return found == buffers.end() ? nullptr : &*found;
}

std::vector<Buffer> name_buffers(std::string_view names, Call::Buffers nameless) {
  require(static_cast<size_t>(std::ranges::count(names, ',')) == nameless.size(), names,
          "must name every buffer, with a comma after each");
  std::vector<Buffer> buffers;
  buffers.reserve(nameless.size());
  for (const ffi::AnyBuffer& buffer : nameless) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(name.size() + 1);
    buffers.emplace_back(name, buffer);
  }
  return buffers;
}

void require_matrix(const Buffer& buffer, int64_t rows, int64_t width) {
  buffer.require_size(rows * width);
  require(is_float(buffer.dtype()) || is_code(buffer.dtype()), buffer.name(),
          "must hold floats or codes");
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

void* Buffer::aligned_data() const {
  require(reinterpret_cast<uintptr_t>(data()) % 16 == 0, name_, "must be aligned to 16 bytes");
  return data();
}

void Buffer::align(std::span<char>& spare, cudaStream_t stream) {
  if (reinterpret_cast<uintptr_t>(data_) % 16 == 0) return;
  const size_t room = ceil_div<size_t>(bytes(), 16) * 16;
  require(room <= spare.size(), name_, "must be aligned to 16 bytes, or fit in the result spare");
  check_launch(cudaMemcpyAsync(spare.data(), data_, bytes(), cudaMemcpyDeviceToDevice, stream));
  data_ = spare.data();
  spare = spare.subspan(room);
}

DType Buffer::dtype() const {
  switch (buffer_.element_type()) {
    case ffi::F32: return DType::kF32;
    case ffi::BF16: return DType::kBF16;
    case ffi::F16: return DType::kF16;
    case ffi::S8: return DType::kI8;
    case ffi::F8E4M3FN: return DType::kF8;
    case ffi::S4: return DType::kI4;
    case ffi::S32: return DType::kI32;
    case ffi::PRED: return DType::kBool;
    default: throw std::invalid_argument(std::string(name_) + " has a dtype that no kernel takes");
  }
}

int Buffer::element_bytes() const {
  switch (buffer_.element_type()) {
    case ffi::S1:
    case ffi::S2:
    case ffi::S4:
    case ffi::U1:
    case ffi::U2:
    case ffi::U4:
    case ffi::F4E2M1FN: throw std::invalid_argument(std::string(name_) + " must hold whole bytes");
    default: return ffi::ByteWidth(buffer_.element_type());
  }
}

size_t Buffer::bytes() const {
  return buffer_.element_type() == ffi::S4 ? (size() + 1) / 2 : size() * element_bytes();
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

Call::Call(Stream stream, Buffers operands, Buffers results, ffi::Dictionary attributes)
    : stream_(stream),
      attributes_(attributes),
      inputs_(name_buffers(attribute<std::string_view>("operands"), operands)),
      outputs_(name_buffers(attribute<std::string_view>("results"), results)) {
  const Buffer* room = find(outputs_, "spare");
  if (!room) return;
  std::span spare(static_cast<char*>(room->aligned_data()), room->bytes());
  for (Buffer& buffer : inputs_) {
    // Those of stacked blocks lie side by side, and no kernel reads one as a vector.
    const bool is_one_scale = buffer.size() == 1 && buffer.name().ends_with("_scale");
    if (!is_one_scale) buffer.align(spare, stream);
  }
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

Scales Call::scales(const std::string& name, const std::vector<Buffer>& buffers, int64_t rows,
                    int width) const {
  const int64_t group = attribute<int64_t>(name + "_group", kMaxExtent);
  require(group > 0 && group <= kMaxExtent, name + "_group", "must be from 1 to 2^30");
  Scales scales{.grouped = group < width, .group = static_cast<int>(group)};
  const Buffer* scale = find(buffers, name + "_scale");
  if (!scale) return scales;

  const int groups = scales.grouped ? ceil_div<int>(width, group) : 1;
  const bool shared = &buffers == &inputs_ && scale->size() == groups;
  scales.row_stride = shared ? 0 : groups;
  scales.scale = scale->as<float>(shared ? groups : rows * groups);
  const Buffer* offset = find(buffers, name + "_offset");
  if (offset) scales.offset = offset->as<float>(scale->size());
  return scales;
}

Source Call::source(const std::string& name, int64_t rows, int width) const {
  const Buffer& values = input(name);
  require_matrix(values, rows, width);
  Source source{values.aligned_data(), values.dtype(),
                ceil_div<int64_t>(values.size() * bit_width(values.dtype()), 8)};
  const bool has_scale = has_input(name + "_scale");
  require(has_scale || !is_code(source.dtype), name + "_scale", "is a missing operand");
  if (has_scale) source.scales = scales(name, inputs_, rows, width);
  return source;
}

Sink Call::sink(const std::string& name, int64_t rows, int width, bool rounded) const {
  const Buffer& values = output(name);
  require_matrix(values, rows, width);
  Sink sink{values.aligned_data(), values.dtype()};
  if (!is_code(sink.dtype) && !rounded) return sink;

  sink.measured = !has_input(name + "_scale");
  sink.scales = scales(name, sink.measured ? outputs_ : inputs_, rows, width);
  require(is_float(sink.dtype) || has_input(name + "_scale") || has_output(name + "_scale"),
          name + "_scale", "is missing");
  if (sink.measured) {
    sink.symmetric = attribute<bool>(name + "_symmetric");
    sink.full_range = attribute<bool>(name + "_full_range");
    require(sink.symmetric || has_output(name + "_offset") == has_output(name + "_scale"),
            name + "_offset", "must come with an asymmetric scale");
  }
  const bool odd_groups = sink.measured && sink.scales.grouped && sink.scales.group.value() % 2;
  require(sink.dtype != DType::kI4 || (width % 2 == 0 && !odd_groups), name,
          "must have rows and measured groups of whole bytes");
  return sink;
}

Sink Call::simple_sink(const std::string& name, int64_t rows, int width) const {
  const Sink simple = sink(name, rows, width);
  require(simple.plain() && !simple.measured && !simple.scales.row_stride, name,
          "must hold floats, or 8-bit codes with one static scale");
  return simple;
}

Source Call::optional_vector(const std::string& name, int width) const {
  if (!has_input(name)) return {};
  require(is_float(input(name).dtype()), name, "must hold floats");
  return source(name, 1, width);
}

const int32_t* Call::optional_ints(std::string_view name, int64_t count) const {
  return has_input(name) ? input(name).as<int32_t>(count) : nullptr;
}

Scratch Call::optional_scratch() const {
  if (!has_output("scratch")) return {};
  const Buffer& scratch = output("scratch");
  scratch.aligned_data();
  return {scratch.as<float>(scratch.size()), scratch.size()};
}

RealRows Call::real_rows(const Buffer& x) const {
  if (!has_input("lengths")) return {};
  return {optional_ints("lengths", x.count_before(-2)), std::max(x.dim(-2), 1)};
}

}  // namespace jaxkern
