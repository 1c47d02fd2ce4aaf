// Choosing tokens and moving them.
#pragma once

#include "common/operands.h"

namespace jaxkern {

// A bit for each token must fit in the shared memory of every card.
inline constexpr int kMaxSortedTokens = 1 << 19;

// Sorts each row of [rows, keep]. It is fast if the values are in [0, num_tokens).
cudaError_t sort_tokens(const int32_t* indices, int32_t* sorted, int rows, int keep, int num_tokens,
                        cudaStream_t stream);

// Lists, in order, where the `keep` smallest of each row of [rows, num_tokens] are. Of equal
// tickets, the earlier counts as smaller.
cudaError_t select_tokens(const uint32_t* tickets, int32_t* indices, int rows, int num_tokens,
                          int keep, cudaStream_t stream);

inline constexpr int kPackedTileRows = 128;
inline constexpr int kPackedGroup = 128;  // The sequences that are put in order together.
inline constexpr int kMaxPackedLength = 1 << 23;

// Each array is as in jaxkern/ops/packing.py, with one leading axis of `matrices`. None is empty.
struct PackArgs {
  const uint8_t* mask;
  int matrices;
  int sequences;
  int length;
  int32_t* places;
  int32_t* tokens;
  int32_t* count;
  int32_t* starts;
  int32_t* lengths;
  int32_t* tiles;

  // The rest is scratch memory.
  int2* in_group;   // For each sequence: its first row, and the tile that it opens, counted from 1.
  int2* of_groups;  // For each group: its rows and its tiles.
};

cudaError_t pack_tokens(const PackArgs& args, cudaStream_t stream);

struct MoveArgs {
  void* whole;             // [sequences, length, token_bytes], aligned to 16 bytes.
  void* part;              // [sequences, keep, token_bytes], likewise.
  const int32_t* indices;  // [sequences, keep]
  int sequences;
  int length;
  int keep;
  int token_bytes;
};

// Writes `part`, with zeros for an index outside the sequence.
cudaError_t gather_tokens(const MoveArgs& args, cudaStream_t stream);

// Overwrites tokens of `whole`. `scratch` is [sequences, length].
cudaError_t scatter_tokens(const MoveArgs& args, int32_t* scratch, cudaStream_t stream);

}  // namespace jaxkern
