// A stable sort lists the entries of each row of the result, whose threads then add them in order.
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>

#include "common/row/column_sums.cuh"
#include "tokens/sum_rows.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256, kWarps = kLongStretch / kShortStretch;
constexpr int kEach = 2;  // The vectors of a thread that writes the result.

struct Params : SumRowsArgs {
  int all_rows;  // Also the key of an id that names no row.
  int vectors;
  Divisor threads;  // For a row.
  uint32_t* keys;
  int32_t* sources;  // For each key, its row of x.

  __device__ int2* spans() const { return reinterpret_cast<int2*>(bounds); }

  // The row of `partials` for the stretch of this length that starts at `entry`.
  __device__ int partial(int length, int entry) const {
    return entry / length + (length == kLongStretch ? entries() / kShortStretch : 0);
  }

  __device__ bool is_stretch(int length, int entry) const {
    return entry + length <= entries() && keys[entry] == keys[entry + length - 1] &&
           keys[entry] < all_rows;
  }
};

__global__ void find_keys(const Params args) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < args.all_rows) args.spans()[i] = {};
  if (i >= args.entries()) return;
  const int64_t row = int64_t{args.ids[i]} - (args.offset ? *args.offset : 0);
  args.keys[i] = row >= 0 && row < args.rows ? i / args.count * args.rows + row : args.all_rows;
  args.sources[i] = i;
}

// Adds the vectors `columns` of the rows `row(i)` of `data`, for i from `first` up to `end`.
template <DType T, int kAtOnce, int N, class Row>
__device__ __forceinline__ void add_rows(Array<Vector, N>& sums, const void* data, int vectors,
                                         const Array<int, N>& columns, int first, int end,
                                         Row row) {
#pragma unroll 1
  for (; first < end; first += kAtOnce) {
    const auto rows = Array<int, kAtOnce>::of([&](int i) { return row(min(first + i, end - 1)); });
    Packed loads[kAtOnce][N] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce * N; ++i) {
      const int64_t vector = int64_t{rows[i / N]} * vectors + columns[i % N];
      if (first + i / N < end) load<T>(loads[i / N][i % N], vector_at<T>(data, vector));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * N; ++i) {
      sums[i % N] = sums[i % N] + decode<T>(loads[i / N][i % N]);
    }
  }
}

template <DType T, int N>
__device__ __forceinline__ void add_entries(Array<Vector, N>& sums, const Params& args,
                                            const Array<int, N>& columns, int first, int end) {
  add_rows<T, 16 / N / byte_width(T)>(sums, args.x.data, args.vectors, columns, first, end,
                                      [&](int entry) { return __ldg(args.sources + entry); });
}

// A block takes 256 columns of a long stretch, and each warp a short one. It also marks where the
// entries of each row start and end.
template <DType T>
__global__ void __launch_bounds__(32 * kWarps, 2) sum_stretches(const Params args) {
  const int start = blockIdx.x * kLongStretch, entry = start + threadIdx.y * 32 + threadIdx.x;
  if (blockIdx.y == 0 && entry < min(start + kLongStretch, args.entries())) {
    const uint32_t key = args.keys[entry];
    if (key < args.all_rows) {
      int2& span = args.spans()[key];
      if (entry == 0 || args.keys[entry - 1] != key) span.x = entry;
      if (entry + 1 == args.entries() || args.keys[entry + 1] != key) span.y = entry + 1;
    }
  }

  const int first = start + threadIdx.y * kShortStretch, column = blockIdx.y * 32 + threadIdx.x;
  const bool is_long = args.is_stretch(kLongStretch, start), has_column = column < args.vectors;
  Array<Vector, 1> sums{};
  if (has_column && args.is_stretch(kShortStretch, first)) {
    add_entries<T, 1>(sums, args, {column}, first, first + kShortStretch);
    const int64_t row = args.partial(kShortStretch, first);
    char* mine = vector_at<DType::kF32>(args.partials, row * args.vectors + column);
    if (!is_long) store<DType::kF32>(mine, encode<DType::kF32>(sums[0]));
  }
  if (!is_long) return;
  const int64_t row = args.partial(kLongStretch, start);
  float* mine = args.partials + (row * args.vectors + column) * kVector;
  store_column_sums<32 * kWarps>(has_column ? mine : nullptr, sums[0]);
}

template <DType T>
__global__ void __launch_bounds__(kThreads, 3) sum_spans(const Params args) {
  const int threads = args.threads.value();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = args.threads.divide_wide(thread);
  if (row >= args.all_rows) return;
  const int column = thread - row * threads;
  const auto columns =
      Array<int, kEach>::of([&](int v) { return min(column + v * threads, args.vectors - 1); });

  // Each turn takes single entries, or stretches, up to where longer ones start or as far as fits.
  Array<Vector, kEach> sums{};
  const int2 span = args.spans()[row];
#pragma unroll 1
  for (int entry = span.x; entry < span.y;) {
    const auto fits = [&](int length) { return entry % length == 0 && entry + length <= span.y; };
    const auto next = [&](int length) { return (entry / length + 1) * length; };
    int end;
    if (fits(kShortStretch)) {
      const bool is_long = fits(kLongStretch);
      end = is_long ? span.y / kLongStretch * kLongStretch
                    : min(next(kLongStretch), span.y / kShortStretch * kShortStretch);
      const int2 rows =
          is_long ? int2{args.partial(kLongStretch, entry), args.partial(kLongStretch, end)}
                  : int2{entry / kShortStretch, end / kShortStretch};
      add_rows<DType::kF32, 2>(sums, args.partials, args.vectors, columns, rows.x, rows.y,
                               [](int partial) { return partial; });
    } else {
      end = next(kShortStretch) + kShortStretch <= span.y ? next(kShortStretch) : span.y;
      add_entries<T>(sums, args, columns, entry, end);
    }
    entry = end;
  }
#pragma unroll
  for (int v = 0; v < kEach; ++v) {
    if (column + v * threads < args.vectors) {
      store_floats(args.out, row * args.vectors + columns[v], sums[v]);
    }
  }
}

cudaError_t sort_entries(Params& args, cudaStream_t stream) {
  const int entries = args.entries(), bits = std::bit_width<unsigned>(args.all_rows);
  cub::DoubleBuffer<uint32_t> keys(args.keys, args.keys + entries);
  cub::DoubleBuffer<int32_t> sources(args.sources, args.sources + entries);
  size_t bytes = args.storage.floats * sizeof(float);  // CUB refuses too few.
  const cudaError_t status = cub::DeviceRadixSort::SortPairs(args.storage.data, bytes, keys,
                                                             sources, entries, 0, bits, stream);
  args.keys = keys.Current();
  args.sources = sources.Current();
  return status;
}

template <DType T>
cudaError_t sum_sorted(const Params& args, cudaStream_t stream) {
  const dim3 grid(ceil_div(args.entries(), kLongStretch), ceil_div(args.vectors, 32));
  sum_stretches<T><<<grid, dim3(32, kWarps), 0, stream>>>(args);
  const int64_t threads = int64_t{args.all_rows} * args.threads.value();
  sum_spans<T><<<ceil_div<int64_t>(threads, kThreads), kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace

cudaError_t sum_rows(const SumRowsArgs& call, cudaStream_t stream) {
  const int vectors = call.width / kVector;
  Params args{call,
              call.matrices * call.rows,
              vectors,
              ceil_div(vectors, kEach),
              reinterpret_cast<uint32_t*>(call.order),
              call.order + int64_t{2} * call.entries()};
  const int blocks = ceil_div(std::max(args.all_rows, args.entries()), kThreads);
  find_keys<<<blocks, kThreads, 0, stream>>>(args);
  if (const cudaError_t status = sort_entries(args, stream)) return status;
  using enum DType;
  const DType dtype = args.x.dtype;
  return (dtype == kBF16  ? sum_sorted<kBF16>
          : dtype == kF16 ? sum_sorted<kF16>
                          : sum_sorted<kF32>)(args, stream);
}

}  // namespace jaxkern
