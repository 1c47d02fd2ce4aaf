// A custom call's buffers by name, checked and turned into kernel operands.
//
// The attributes `operands` and `results` list the buffers' names, each followed by a comma, so
// an optional buffer is simply left out. Every size comes from a buffer. A check that fails
// throws std::invalid_argument. Operands that are not aligned move into the result `spare`.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/operands.h"
#include "xla/ffi/api/ffi.h"

namespace jaxkern {

void require(bool condition, std::string_view name, std::string_view need);
void check_launch(cudaError_t status);

class Buffer {
 public:
  Buffer(std::string_view name, xla::ffi::AnyBuffer buffer)
      : name_(name), buffer_(buffer), data_(buffer.untyped_data()) {}

  std::string_view name() const { return name_; }
  void* data() const { return data_; }
  // The same, which must be a multiple of 16.
  void* aligned_data() const;
  int64_t size() const { return buffer_.element_count(); }
  DType dtype() const;
  // Takes any dtype of whole bytes.
  int element_bytes() const;
  // Takes int4 too.
  size_t bytes() const;

  // `axis` counts from the end: -1 is the last.
  int dim(int axis) const;
  // The product of the dimensions before `axis`.
  int count_before(int axis) const;
  int rows() const { return count_before(-1); }

  // The data, which must be `count` elements of float, int32_t or uint32_t.
  template <class T>
  T* as(int64_t count) const {
    constexpr bool kFloat = std::is_same_v<T, float>, kSigned = std::is_signed_v<T>;
    require(buffer_.element_type() == (kFloat    ? xla::ffi::F32
                                       : kSigned ? xla::ffi::S32
                                                 : xla::ffi::U32),
            name_,
            kFloat    ? "must be float32"
            : kSigned ? "must be int32"
                      : "must be uint32");
    require_size(count);
    return static_cast<T*>(data());
  }

  void require_size(int64_t count) const;

  // If the data is not aligned, copies it to the front of `spare`, and advances that.
  void align(std::span<char>& spare, cudaStream_t stream);

 private:
  std::string_view name_;
  xla::ffi::AnyBuffer buffer_;
  void* data_;
};

class Call {
 public:
  using Buffers = std::span<const xla::ffi::AnyBuffer>;

  Call(Stream stream, Buffers operands, Buffers results, xla::ffi::Dictionary attributes);

  Stream stream() const { return stream_; }
  const std::vector<Buffer>& inputs() const { return inputs_; }
  const std::vector<Buffer>& outputs() const { return outputs_; }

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

  template <class T>
  T attribute(std::string_view name, T otherwise) const {
    return attributes_.contains(name) ? attribute<T>(name) : otherwise;
  }

  // The input `name`. Codes come with `name_scale`, perhaps with `name_offset`, and with the
  // attribute `name_group` if a row has several groups. A matmul's floats may have a scale too.
  Source source(const std::string& name, int64_t rows, int width) const;
  // The result `name`, likewise. A static scale is an input, and measured ones are results. The
  // attributes `name_symmetric` and `name_full_range` choose the grid. With `rounded`, floats too
  // are rounded to codes first, and measured scales are not kept.
  Sink sink(const std::string& name, int64_t rows, int width, bool rounded = false) const;
  // A result of floats, or of 8-bit codes with one static scale.
  Sink simple_sink(const std::string& name, int64_t rows, int width) const;
  // These give null data if the buffer is absent.
  Source optional_vector(const std::string& name, int width) const;
  const int32_t* optional_ints(std::string_view name, int64_t count) const;
  Scratch optional_scratch() const;
  // The input `lengths`, which has an entry for each matrix of `x`.
  RealRows real_rows(const Buffer& x) const;

 private:
  Scales scales(const std::string& name, const std::vector<Buffer>& buffers, int64_t rows,
                int width) const;

  Stream stream_;
  xla::ffi::Dictionary attributes_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
};

}  // namespace jaxkern
