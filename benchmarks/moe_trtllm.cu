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

// One rank's memory. `received` holds rows, ids and weights, with room for `tokens` of each rank.
struct Workspace {
  int *state, *target_ranks, *target_indices;
  void* received[3];
  uint8_t* staged;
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
    std::copy_n(theirs.received, 3, params.recv_buffers[peer]);
  }
  moe_a2a_prepare_dispatch_launch(params);
  moe_a2a_dispatch_launch(params);
  moe_a2a_sanitize_expert_ids_launch(static_cast<int*>(mine.received[1]), mine.state + kReceived,
                                     params.flag_val, -1, params.ep_size, problem->tokens,
                                     params.top_k, stream, problem->overlap);
  return cudaGetLastError();
}

// `y` is an ordinary tensor, so it is first copied to where the peers can read it.
extern "C" int trtllm_combine(const Problem* problem, int rank, void* y, void* out,
                              cudaStream_t stream) {
  auto params = common_params<MoeA2ACombineParams>(*problem, rank, stream);
  params.source_payload = y;
  params.output_data = out;
  params.elements_per_token = problem->hidden;
  params.dtype = tensorrt_llm::DataType::kBF16;
  params.source_stride_per_token = params.workspace_stride_per_token = 2 * problem->hidden;
  params.wire_bytes_per_token = params.reduce_stride_per_token = 2 * problem->hidden;
  params.prepare_num_tokens = problem->ranks * problem->tokens;
  params.recv_counters = problem->of[rank].state + kReceived;
  for (int peer = 0; peer < problem->ranks; ++peer) {
    const Workspace& theirs = problem->of[peer];
    params.completion_flags[peer] = reinterpret_cast<uint32_t*>(theirs.state + kFlags + 64);
    params.combine_input_buffers[peer] = theirs.staged;
  }
  moe_a2a_prepare_combine_launch(params);
  moe_a2a_combine_launch(params);
  return cudaGetLastError();
}
