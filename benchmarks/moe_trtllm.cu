// Launches TensorRT-LLM's one-sided MoE all-to-all, from its source in flashinfer's package.
// Rows are bfloat16. Ids and weights travel with them, as they do in unicomm.

#include <cuda_runtime.h>

#include <algorithm>

// The source needs only these two of its quantization.cuh, which would also want cuBLAS.
#define TLLM_CUDA_CHECK(call) TLLM_CHECK((call) == cudaSuccess)
template <class A, class B>
__host__ __device__ constexpr auto ceilDiv(A a, B b) {
  return (a + b - 1) / b;
}

#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"

using namespace tensorrt_llm::kernels::moe_comm;

// One rank's memory. The last three have room for `tokens` of each rank.
struct Workspace {
  int *state, *target_ranks, *target_indices;
  int *ids, *weights;
  uint8_t* rows;
};

struct Problem {
  int64_t ranks, tokens, hidden, top_k, experts, overlap;
  Workspace of[8];
};

// The places in `state`, each in a cache line of its own.
enum { kRound = 0, kTokensDone = 64, kSent = 128, kReceived = 192, kFlags = 256 };

template <class Params>
Params common_params(const Problem& problem, int rank, cudaStream_t stream) {
  const Workspace& mine = problem.of[rank];
  Params params{};
  params.ep_size = problem.ranks;
  params.ep_rank = rank;
  params.local_num_tokens = params.max_tokens_per_rank = problem.tokens;
  params.top_k = problem.top_k;
  params.flag_val = reinterpret_cast<uint32_t*>(mine.state + kRound);
  params.topk_target_ranks = mine.target_ranks;
  params.topk_target_indices = mine.target_indices;
  params.timeout_cycles = 5 * kAssumedClockHz;
  params.enable_pdl = problem.overlap;
  params.stream = stream;
  return params;
}

extern "C" int trtllm_dispatch(const Problem* problem, int rank, void* x, int* ids, float* weights,
                               cudaStream_t stream) {
  const Workspace& mine = problem->of[rank];
  auto params = common_params<MoeA2ADispatchParams>(*problem, rank, stream);
  params.num_experts = problem->experts;
  params.token_selected_experts = ids;
  params.num_payloads = 3;
  params.payloads[0] = {x, 2, int(problem->hidden)};
  params.payloads[1] = {ids, 4, params.top_k};
  params.payloads[2] = {weights, 4, params.top_k};
  params.local_token_counter = mine.state + kTokensDone;
  params.send_counters = mine.state + kSent;
  for (int peer = 0; peer < problem->ranks; ++peer) {
    const Workspace& theirs = problem->of[peer];
    params.recv_counters[peer] = theirs.state + kReceived;
    params.completion_flags[peer] = reinterpret_cast<uint32_t*>(theirs.state + kFlags);
    void* const received[] = {theirs.rows, theirs.ids, theirs.weights};
    std::copy_n(received, 3, params.recv_buffers[peer]);
  }
  moe_a2a_prepare_dispatch_launch(params);
  moe_a2a_dispatch_launch(params);
  moe_a2a_sanitize_expert_ids_launch(mine.ids, mine.state + kReceived, params.flag_val, -1,
                                     params.ep_size, problem->tokens, params.top_k, stream,
                                     problem->overlap);
  return cudaGetLastError();
}

// With no token to prepare, its first kernel copies nothing.
extern "C" int trtllm_combine(const Problem* problem, int rank, void* out, cudaStream_t stream) {
  auto params = common_params<MoeA2ACombineParams>(*problem, rank, stream);
  params.source_payload = problem->of[rank].rows;
  params.output_data = out;
  params.elements_per_token = problem->hidden;
  params.dtype = tensorrt_llm::DataType::kBF16;
  params.source_stride_per_token = params.workspace_stride_per_token = 2 * problem->hidden;
  params.wire_bytes_per_token = params.reduce_stride_per_token = 2 * problem->hidden;
  params.prepare_num_tokens = 0;
  params.recv_counters = problem->of[rank].state + kReceived;
  for (int peer = 0; peer < problem->ranks; ++peer) {
    const Workspace& theirs = problem->of[peer];
    params.completion_flags[peer] = reinterpret_cast<uint32_t*>(theirs.state + kFlags + 64);
    params.combine_input_buffers[peer] = theirs.rows;
  }
  moe_a2a_prepare_combine_launch(params);
  // Each token's block waits for the peers. On one GPU so many would leave the last ranks no SM, so
  // a launch with no token does the waiting first.
  if (problem->ranks * problem->tokens > 512) {
    auto waiting = params;
    waiting.local_num_tokens = 0;
    moe_a2a_combine_launch(waiting);
  }
  moe_a2a_combine_launch(params);
  return cudaGetLastError();
}
