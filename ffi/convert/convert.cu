#include "common/row.cuh"
#include "convert/convert.h"

namespace jaxkern {
namespace {

template <class Team>
__global__ void __launch_bounds__(kMaxTeam, 2) convert_kernel(const ConvertArgs args) {
  const Team team(args.width);
  const int row = team.row();
  if (row >= args.rows || !args.real.any_in(row, row + 1)) return;

  int64_t source_row = row;
  bool present = true;
  if (args.ids) {
    source_row = int64_t{args.ids[row]} - (args.offset ? *args.offset : 0);
    present = source_row >= 0 && source_row < args.table_rows;
  }
  team.write(args.out, team.keep([&](int first) {
    return present ? team.read(args.x, source_row, first) : typename Team::Step{};
  }));
}

}  // namespace

cudaError_t convert(const ConvertArgs& args, cudaStream_t stream) {
  const RowShape shape{args.rows, args.width, aligned16(args.x.data, args.out.data),
                       args.out.measured_scale != nullptr};
  return launch_teams(shape, [&]<class Team>(Team*, dim3 grid, dim3 block) {
    convert_kernel<Team><<<grid, block, 0, stream>>>(args);
  });
}

}  // namespace jaxkern
