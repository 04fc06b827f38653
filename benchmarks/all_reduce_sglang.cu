// Launches the four bfloat16 kernels of SGLang's custom all-reduce, as it does inside a graph.

#include "distributed/custom_all_reduce.cuh"

using namespace sglang;

// `scratch` is each rank's zeroed memory: its semaphores, its counter, then its push slots.
struct Problem {
  int64_t ranks, blocks, vectors;
  uint8_t* scratch[8];
};

enum Form { kOneShotPush, kTwoShotPush, kOneShotPull, kTwoShotPull };
constexpr int kCounterAt = 32 << 10, kSlotsAt = 64 << 10;

template <class Params>
int launch(void (*kernel)(Params), const Params& params, int blocks, int vectors,
           cudaStream_t stream) {
  int threads = 128;  // SGLang's rule, for a rank's share of the SMs
  while (threads < 1024 && threads * blocks < vectors) threads *= 2;
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, stream, &early, 1};
  return cudaLaunchKernelEx(&config, kernel, params);
}

template <uint32_t kRanks>
int all_reduce(const Problem& problem, int form, int rank, void* x, void* const* inputs, void* out,
               cudaStream_t stream) {
  const uint32_t vectors = problem.vectors, blocks = problem.blocks;
  AllReducePushParams<kRanks> push{x, out, vectors, uint32_t(rank)};
  AllReducePullParams<kRanks> pull{out, vectors, uint32_t(rank), inputs};
  push.ws.counter = reinterpret_cast<decltype(push.ws.counter)>(problem.scratch[rank] + kCounterAt);
  push.ws.slot_bytes = 16 * vectors;
  for (int p = 0; p < kRanks; ++p) {
    push.ws.workspaces[p] = problem.scratch[p] + kSlotsAt;
    pull.ws.semaphores[p] = reinterpret_cast<device::distributed::Semaphore*>(problem.scratch[p]);
  }
  using Direct = LoadStoreImpl<device::AlignedVector<packed_t<bf16_t>, 4>, kRanks, true>;
  if (form == kOneShotPush)
    return launch(all_reduce_1shot_push_kernel<bf16_t, kRanks, true>, push, blocks, vectors,
                  stream);
  if (form == kTwoShotPush)
    return launch(all_reduce_2shot_push_kernel<bf16_t, kRanks, true>, push, blocks, vectors,
                  stream);
  if (form == kOneShotPull)
    return launch(all_reduce_1shot_pull_kernel<Direct, bf16_t, kRanks, true>, pull, blocks, vectors,
                  stream);
  return launch(all_reduce_2shot_pull_kernel<Direct, bf16_t, kRanks, true>, pull, blocks,
                vectors / kRanks, stream);
}

// `inputs` is a device table of the ranks' x. Two-shot pull leaves its result in x.
extern "C" int sglang_all_reduce(const Problem* problem, int form, int rank, void* x,
                                 void* const* inputs, void* out, cudaStream_t stream) {
  auto* run = problem->ranks == 2   ? all_reduce<2>
              : problem->ranks == 4 ? all_reduce<4>
                                    : all_reduce<8>;
  return run(*problem, form, rank, x, inputs, out, stream);
}
