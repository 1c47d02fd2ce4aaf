// A custom call's buffers by name, checked and turned into kernel operands.
//
// The attributes `operands` and `results` list the buffers' names, each followed by a comma, so
// an optional buffer is simply left out. Every size comes from a buffer. A check that fails
// throws std::invalid_argument.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/operands.h"
#include "xla/ffi/api/ffi.h"

namespace jaxkern {

// The most rows or columns. It leaves kernels room to round up in 32 bits.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

void require(bool condition, std::string_view name, std::string_view need);
void check_launch(cudaError_t status);

class Buffer {
 public:
  Buffer(std::string_view name, xla::ffi::AnyBuffer buffer) : name_(name), buffer_(buffer) {}

  std::string_view name() const { return name_; }
  void* data() const { return buffer_.untyped_data(); }
  int64_t size() const { return buffer_.element_count(); }
  DType dtype() const;

  // `axis` counts from the end: -1 is the last.
  int dim(int axis) const;
  // The product of the dimensions before `axis`.
  int count_before(int axis) const;
  int rows() const { return count_before(-1); }

  // The data, which must be `count` elements of float or int32_t.
  template <class T>
  T* as(int64_t count) const {
    constexpr bool kFloat = std::is_same_v<T, float>;
    require(dtype() == (kFloat ? DType::kF32 : DType::kI32), name_,
            kFloat ? "must be float32" : "must be int32");
    require_size(count);
    return static_cast<T*>(data());
  }

  void require_size(int64_t count) const;

 private:
  std::string_view name_;
  xla::ffi::AnyBuffer buffer_;
};

class Call {
 public:
  Call(cudaStream_t stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  cudaStream_t stream() const { return stream_; }

  bool has_input(std::string_view name) const;
  bool has_output(std::string_view name) const;
  const Buffer& input(std::string_view name) const;
  const Buffer& output(std::string_view name) const;

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    require(value.has_value(), name, "is a missing attribute, or has the wrong type");
    return *value;
  }

  // The input `name`, with `name_scale` if it holds codes.
  Source source(const std::string& name, int64_t rows, int64_t width) const;
  // The result `name`. Codes come with `name_scale`: an input if static, a result if measured.
  Sink sink(const std::string& name, int64_t rows, int64_t width) const;
  // These give null data if the input is absent.
  Source optional_vector(const std::string& name, int64_t width) const;
  const int32_t* optional_ints(std::string_view name, int64_t count) const;
  // The input `lengths`, which has an entry for each matrix of `x`.
  RealRows real_rows(const Buffer& x) const;

 private:
  cudaStream_t stream_;
  xla::ffi::Dictionary attributes_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
};

}  // namespace jaxkern
