// Launches DeepEP 2.5's four kernels for one shape of bfloat16 rows, with its own grids and warps.
// Several reductions are allowed, and the host waits for no count.

#include <algorithm>
#include <deep_ep/impls/ep/combine.cuh>
#include <deep_ep/impls/ep/combine_reduce_epilogue.cuh>
#include <deep_ep/impls/ep/dispatch.cuh>
#include <deep_ep/impls/ep/dispatch_copy_epilogue.cuh>

using namespace deep_ep::ep;

struct Rank {
  char* window;
  void* x;
  int64_t* ids;
  float* weights;
  int *rank_ends, *expert_ends, *expert_counts, *slots;
  nv_bfloat16* rows;
  int64_t* row_ids;
  float* row_weights;
  int* sources;
  nv_bfloat16* out;
};

constexpr int kSharedBytes = 232448, kRowBytes = 2 * HIDDEN, kCountingWarps = 4;
constexpr int64_t kTimeoutCycles = 6'000'000'000;

constexpr int round_up(int n, int unit) { return (n + unit - 1) / unit * unit; }
// A warp's slot holds a row, what travels with it, and a barrier.
constexpr int warps_for(int bytes, int beside_row, int most) {
  return std::min(bytes / (round_up(kRowBytes + round_up(beside_row, 32), 64) + 32), most);
}
constexpr int kDispatchWarps =
    warps_for(kSharedBytes - 4 * round_up(RANKS + EXPERTS, 32 * kCountingWarps), 12 * TOP_K + 4,
              32 - kCountingWarps);
constexpr int kCopyWarps = warps_for(kSharedBytes, 12 * TOP_K + 4, 32);
constexpr int kCombineWarps = warps_for(kSharedBytes, 8 * TOP_K, 32);
constexpr int kReduceWarps = std::min(kSharedBytes / round_up(kRowBytes, 64), 32);

static auto* const dispatch =
    dispatch_impl<true, false, false, SMS, kCountingWarps, kDispatchWarps, RANKS, kRowBytes, 0,
                  TOKENS, EXPERTS, TOP_K, 1, 1, kTimeoutCycles>;
template <int kSms>
static auto* const copy =
    dispatch_copy_epilogue_impl<EXPANDS, false, false, kSms, 1, kCopyWarps, 1, RANKS, kRowBytes, 0,
                                TOKENS, EXPERTS, TOP_K, 1>;
static auto* const combine = combine_impl<true, EXPANDS, true, SMS, kCombineWarps, RANKS, HIDDEN,
                                          TOKENS, EXPERTS, TOP_K, 1, kTimeoutCycles>;
template <int kSms>
static auto* const reduce = combine_reduce_epilogue_impl<EXPANDS, true, kSms, kReduceWarps, 1,
                                                         RANKS, HIDDEN, TOKENS, EXPERTS, TOP_K>;

// The main kernels are cooperative, in clusters of 2, and the epilogues are dependent launches.
template <class Kernel, class... Arguments>
static void launch(Kernel kernel, bool is_epilogue, int blocks, int warps, cudaStream_t stream,
                   Arguments... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = is_epilogue ? cudaLaunchAttributeProgrammaticStreamSerialization
                                 : cudaLaunchAttributeCooperative;
  attributes[0].val.cooperative = 1;  // both kinds keep their switch there
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(32 * warps), kSharedBytes,
                                  stream,       attributes,       is_epilogue ? 1u : 2u};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

static ncclDevComm_t windows_of(const Rank* ranks) {
  ncclDevComm_t comm{};
  for (int p = 0; p < RANKS; ++p) comm.windows[p] = ranks[p].window;
  return comm;
}

extern "C" int deep_ep_load() {
  for (void* kernel : {(void*)dispatch, (void*)copy<SMS>, (void*)copy<ALL_SMS>, (void*)combine,
                       (void*)reduce<SMS>, (void*)reduce<ALL_SMS>})
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  return cudaGetLastError();
}

extern "C" int deep_ep_dispatch(const Rank* ranks, int rank, int all_sms, cudaStream_t stream) {
  const Rank& me = ranks[rank];
  char* const buffer = me.window + deep_ep::kNumMaxSignalBytes;
  launch(dispatch, false, SMS, kCountingWarps + kDispatchWarps, stream, me.x, nullptr, me.ids,
         me.weights, nullptr, me.rank_ends, me.expert_ends, me.expert_counts, me.slots, TOKENS, 0,
         0, windows_of(ranks), me.window, buffer, me.window, nullptr, rank);
  launch(all_sms ? copy<ALL_SMS> : copy<SMS>, true, all_sms ? ALL_SMS : SMS, kCopyWarps, stream,
         buffer, me.window, me.rank_ends, me.expert_ends + !EXPANDS, me.rows, nullptr,
         EXPANDS ? nullptr : me.row_ids, me.row_weights, me.sources, nullptr, me.expert_counts,
         RANKS * TOKENS, 0, 0, 0, rank);
  return cudaGetLastError();
}

extern "C" int deep_ep_combine(const Rank* ranks, int rank, int all_sms, cudaStream_t stream) {
  const Rank& me = ranks[rank];
  char* const buffer = me.window + deep_ep::kNumMaxSignalBytes;
  launch(combine, false, SMS, kCombineWarps, stream, me.rows, nullptr, me.sources, me.rank_ends,
         windows_of(ranks), me.window, buffer, me.window, rank, RANKS * TOKENS);
  launch(all_sms ? reduce<ALL_SMS> : reduce<SMS>, true, all_sms ? ALL_SMS : SMS, kReduceWarps,
         stream, me.out, nullptr, me.ids, buffer, nullptr, nullptr, TOKENS, 0, rank);
  return cudaGetLastError();
}
