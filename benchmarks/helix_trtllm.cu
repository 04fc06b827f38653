// Launches TensorRT-LLM's Helix all-to-all, from its source in flashinfer's package.

#include <cuda_runtime.h>

// All that the source needs of its cudaUtils.h.
#define TLLM_CUDA_CHECK(call) TLLM_CHECK((call) == cudaSuccess)

#include "tensorrt_llm/kernels/helixAllToAll.cu"

using namespace tensorrt_llm::kernels;

extern "C" size_t workspace_bytes(int ranks) { return computeHelixWorkspaceSizePerRank(ranks); }

extern "C" int initialize(uint64_t* own_workspace, int ranks, cudaStream_t stream) {
  initializeHelixWorkspace(own_workspace, ranks, stream);
  return cudaGetLastError();
}

// `partial` is bfloat16 [entries, ranks, width], and `stats` float32 [entries, ranks, 2].
extern "C" int all_to_all(uint8_t* partial, uint8_t* stats, uint8_t* partial_out,
                          uint8_t* stats_out, uint64_t* workspaces, int rank, int ranks,
                          int entries, int width, int blocks, int overlap, cudaStream_t stream) {
  HelixAllToAllParams params{};
  params.sendFields[0] = {partial, width, 2, 2 * width};
  params.recvFields[0] = {partial_out, width, 2, 2 * width};
  params.sendFields[1] = {stats, 2, 4, 8};
  params.recvFields[1] = {stats_out, 2, 4, 8};
  params.entryCount = entries;
  params.workspace = workspaces;
  params.workspaceStrideInU64 = workspace_bytes(ranks) / 8;
  params.cpRank = rank;
  params.cpSize = ranks;
  params.channelCount = blocks / 2;  // each has a block that sends and one that receives
  params.maxChannelCount = computeHelixMaxChannelCount(ranks);
  launchHelixAllToAll(params, false, overlap, stream);
  return cudaGetLastError();
}
