// Launches vLLM's and TensorRT-LLM's bfloat16 all-reduce kernels from flashinfer's headers.
// RANKS is the group's size and BLOCKS each rank's budget of SMs.

#include <cuda_runtime.h>

// TensorRT-LLM sizes its grid for a whole GPU. Here each rank has a part of one.
inline cudaError_t budgeted_attribute(int* value, cudaDeviceAttr attribute, int device) {
  if (attribute != cudaDevAttrMultiProcessorCount)
    return cudaDeviceGetAttribute(value, attribute, device);
  *value = BLOCKS;
  return cudaSuccess;
}
#define cudaDeviceGetAttribute budgeted_attribute
#define FLASHINFER_LOGGING_H_  // it needs spdlog, and nothing here logs

#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

using bf16 = __nv_bfloat16;

// `inputs` is a device table of the ranks' inputs; `signals` a host table of zeroed scratch.
extern "C" int vllm_all_reduce(void* inputs, void** signals, bf16* out, int rank, int elements,
                               int two_shot, cudaStream_t stream) {
  vllm::RankSignals all{};
  for (int p = 0; p < RANKS; ++p) all.signals[p] = static_cast<vllm::Signal*>(signals[p]);
  const int vectors = elements / 8;
  const int blocks = std::min(std::min(BLOCKS, vllm::kMaxBlocks), (vectors + 511) / 512);
  auto* kernel = two_shot ? vllm::cross_device_reduce_2stage<bf16, RANKS>
                          : vllm::cross_device_reduce_1stage<bf16, RANKS>;
  kernel<<<blocks, 512, 0, stream>>>(static_cast<vllm::RankData*>(inputs), all, all.signals[rank],
                                     out, rank, vectors);
  return cudaGetLastError();
}

// `overlap` is 0 for none, 1 for programmatic dependent launch, 2 for that with an early trigger.
// `norm` is null, or a host table of the residual, the weight, the new residual and the scales.
// With scales, `out` gets FP8 with a power of two for each 128 values.
extern "C" int trtllm_all_reduce(void** workspace, bf16* x, bf16* out, int rank, int elements,
                                 int width, int two_shot, int overlap, bf16** norm,
                                 cudaStream_t stream) {
  using namespace flashinfer::trtllm_allreduce_fusion;
  AllReduceFusionParams<bf16> params{};
  params.nranks = RANKS;
  params.rank = rank;
  params.size = elements;
  params.hidden_dim = width;
  params.workspace = workspace;
  params.allreduce_in = x;
  params.allreduce_out = out;
  params.use_oneshot = !two_shot;
  params.stream = stream;
  params.trigger_completion_at_end = overlap < 2;
  if (norm != nullptr) {
    params.residual_in = norm[0];
    params.rms_gamma = norm[1];
    params.residual_out = norm[2];
    params.rms_eps = 1e-6f;
    if (norm[3] != nullptr) {
      params.quant_out = out;
      params.scale_out = norm[3];
      params.block_quant_group_size = 128;
      params.tma_aligned_mn = elements / params.hidden_dim;
      constexpr auto kPattern =
          AllReduceFusionPattern::kARResidualRMSNormPerTokenGroupFP8PackedQuant;
      return allreduce_fusion_kernel_launcher<kPattern, bf16, RANKS, true>(params, overlap > 0);
    }
    params.norm_out = out;
    return allreduce_fusion_kernel_launcher<AllReduceFusionPattern::kARResidualRMSNorm, bf16, RANKS,
                                            true>(params, overlap > 0);
  }
  return allreduce_fusion_kernel_launcher<AllReduceFusionPattern::kAllReduce, bf16, RANKS, true>(
      params, overlap > 0);
}
