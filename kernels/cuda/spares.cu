// The plan of a dispatch with spare experts. unicomm.plugin.Kernels documents the operands.

#include "local.cuh"
#include "spares.h"

// One block.
KERNEL(plan_loans, const i64* counts; i64 * scratch; Loans<i64> loans; i64 rank, slack;) {
  const LoanPlanner<i64> planner{args.loans, args.counts, args.scratch};
  FOR_ITEMS(expert, u64(planner.experts())) planner.count_expert(expert);
  __syncthreads();
  FOR_ITEMS(rank, u64(args.loans.ranks)) planner.count_rank(rank);
  __syncthreads();
  if (threadIdx.x == 0) planner.lend(args.slack);
  __syncthreads();
  FOR_ITEMS(loan, u64(args.loans.count())) planner.localize(loan, args.rank);
}

KERNEL(assign_slots, const int* ids, *position; int* servers; Loans<i64> loans; u64 slots;) {
  FOR_ITEMS(slot, args.slots)
  args.servers[slot] = args.loans.server(args.ids[slot], args.position[slot]);
}
