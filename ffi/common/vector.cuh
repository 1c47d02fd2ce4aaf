// Eight neighbours, the unit in which kernels move data: as floats, and as they lie in memory.
#pragma once

#include "common/elements.cuh"

namespace jaxkern {

inline constexpr int kVector = 8;

// The same value, from an origin that the compiler cannot see. It then keeps the value in a
// register, where it would compute it again at each use or move its computation further down.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Values in registers. Its arithmetic is elementwise, with an array or with a float.
template <class T, int N>
struct Array {
  T at[N];

  template <class F>
  __device__ __forceinline__ static Array of(F f) {
    Array result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.at[i] = f(i);
    return result;
  }

  __device__ __forceinline__ const T& operator[](int i) const { return at[i]; }
  __device__ __forceinline__ T& operator[](int i) { return at[i]; }
  __device__ __forceinline__ friend Array operator+(const Array& a, const Array& b) {
    return of([&](int i) { return a[i] + b[i]; });
  }
  __device__ __forceinline__ friend Array operator*(const Array& a, const Array& b) {
    return of([&](int i) { return a[i] * b[i]; });
  }
  __device__ __forceinline__ friend Array operator+(const Array& a, float b) {
    return of([&](int i) { return a[i] + b; });
  }
  __device__ __forceinline__ friend Array operator*(const Array& a, float b) {
    return of([&](int i) { return a[i] * b; });
  }
};

using Vector = Array<float, kVector>;

// A vector's bits. A dtype of b bits fills the first b / 4 words.
struct Packed {
  uint32_t words[kVector];
};

// The address of vector number `vector`, each of which takes bit_width(T) bytes.
template <DType T>
__device__ __forceinline__ char* vector_at(const void* data, int64_t vector) {
  return static_cast<char*>(const_cast<void*>(data)) + vector * bit_width(T);
}

inline constexpr unsigned kPrefetchBytes = 64;  // What L2 fetches at once.

__device__ __forceinline__ void prefetch_to_l2(const void* data, int64_t byte) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(data) + byte));
}

template <DType T>
__device__ __forceinline__ void load(Packed& packed, const char* address) {
  uint32_t* words = packed.words;
  if constexpr (T == DType::kI4) {
    words[0] = __ldg(reinterpret_cast<const uint32_t*>(address));
  } else if constexpr (is_code(T)) {
    const uint2 two = __ldg(reinterpret_cast<const uint2*>(address));
    words[0] = two.x, words[1] = two.y;
  } else {
#pragma unroll
    for (int i = 0; i < bit_width(T) / 16; ++i, words += 4) {
      const uint4 four = __ldg(reinterpret_cast<const uint4*>(address) + i);
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
  }
}

// Takes any `index`, or with kAligned any multiple of 8. Elements outside the source are not read,
// and hold arbitrary bits.
template <DType T, bool kAligned>
__device__ __forceinline__ void load_anywhere(Packed& packed, const Source& source, int64_t index) {
  constexpr int kWords = bit_width(T) / 4;
  const int64_t bit = index * bit_width(T), first = bit >> 5;
  const int end = min((source.bytes >> 2) - first, int64_t{kWords + 1});
  if (kAligned && end >= kWords) {
    return load<T>(packed, vector_at<T>(source.data, index >> 3));
  }
  // The words around the vector, shifted into place. The source may end in a part of a word.
  const int begin = !kAligned && first < 0 ? -first : 0;
  const uint32_t* words = static_cast<const uint32_t*>(source.data) + first;
  uint32_t tail = 0;
  if (T != DType::kF32 && end <= kWords) {
#pragma unroll 1
    for (int i = 0; i < (source.bytes & 3); ++i) {
      tail |= __ldg(reinterpret_cast<const uint8_t*>(words + end) + i) << 8 * i;
    }
  }
  const auto word = [&](int i) { return i >= begin && i < end ? __ldg(words + i) : tail; };
  const auto around = Array<uint32_t, kWords + 1>::of(word);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    packed.words[i] =
        kAligned || T == DType::kF32 ? around[i] : __funnelshift_r(around[i], around[i + 1], bit);
  }
}

template <DType T>
__device__ __forceinline__ void store(char* address, const Packed& packed) {
  const uint32_t* words = packed.words;
  if constexpr (T == DType::kI4) {
    *reinterpret_cast<uint32_t*>(address) = words[0];
  } else if constexpr (is_code(T)) {
    *reinterpret_cast<uint2*>(address) = {words[0], words[1]};
  } else {
#pragma unroll
    for (int i = 0; i < bit_width(T) / 16; ++i, words += 4) {
      reinterpret_cast<uint4*>(address)[i] = {words[0], words[1], words[2], words[3]};
    }
  }
}

// Stores element i only if bit i of `mask` is set. Two int4 codes in one byte go together.
template <DType T>
__device__ __forceinline__ void store_some(char* address, const Packed& packed, unsigned mask) {
  using Unit = std::conditional_t<is_code(T), uint8_t,
                                  std::conditional_t<T == DType::kF32, uint32_t, uint16_t>>;
  constexpr int kEach = T == DType::kI4 ? 2 : 1;
#pragma unroll
  for (int i = 0; i < kVector / kEach; ++i) {
    const int byte = i * sizeof(Unit);
    if (mask >> i * kEach & 1) {
      reinterpret_cast<Unit*>(address)[i] = packed.words[byte / 4] >> byte % 4 * 8;
    }
  }
}

template <DType T>
__device__ __forceinline__ float decode_element(const Packed& packed, int i) {
  const uint32_t word = packed.words[i * bit_width(T) / 32];
  if constexpr (T == DType::kI8) {
    // Only in this form does the conversion pick the byte by itself.
    int code;
    asm("bfe.s32 %0, %1, %2, 8;" : "=r"(code) : "r"(word), "r"(i % 4 * 8));
    return code;
  } else if constexpr (T == DType::kI4) {
    // The code plus 8 goes into the mantissa of 2^23.
    const uint32_t bytes = ((word ^ 0x88888888) >> i % 2 * 4) & 0x0F0F0F0F;
    return __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7440 + i / 2)) - (0x1p23f + 8);
  } else if constexpr (T == DType::kF8) {
    const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(word >> i / 2 % 2 * 16, __NV_E4M3);
    return decode<DType::kF16>(i % 2 ? pair.y : pair.x);
  } else if constexpr (T == DType::kBF16) {
    return __uint_as_float(i % 2 ? word & 0xFFFF0000 : word << 16);
  } else {
    return decode<T>(word >> i * bit_width(T) % 32);
  }
}

template <DType T>
__device__ __forceinline__ Vector decode(const Packed& packed) {
  return Vector::of([&](int i) { return decode_element<T>(packed, i); });
}

// Rounds as push_pair does.
template <DType T>
__device__ __forceinline__ Packed encode(const Vector& values) {
  constexpr int kEach = 32 / bit_width(T);
  Packed packed;
#pragma unroll
  for (int word = 0; word < kVector / kEach; ++word) {
    const float* mine = values.at + word * kEach;
    uint32_t bits = 0;
    if constexpr (T == DType::kF32) {
      bits = __float_as_uint(*mine);
    } else {
#pragma unroll
      for (int i = kEach - 2; i >= 0; i -= 2) bits = push_pair<T>(bits, mine[i], mine[i + 1]);
    }
    packed.words[word] = bits;
  }
  return packed;
}

// Writes vector number `vector` of an array of floats.
__device__ __forceinline__ void store_floats(const Sink& sink, int64_t vector,
                                             const Vector& values) {
  Floats::with(sink.dtype, [&](auto tag) {
    store<tag.value>(vector_at<tag.value>(sink.data, vector), encode<tag.value>(values));
  });
}

}  // namespace jaxkern
