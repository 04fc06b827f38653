// NCCL's device types, as far as DeepEP's kernels name them. Those that serve a network do nothing.
#pragma once

struct ncclDevComm_t {
  char* windows[8];
  int ginContextCount;
};
using ncclWindow_t = char*;
using ncclGinSignal_t = unsigned;

struct ncclTeamTagLsa {};
struct ncclTeamTagWorld {};
struct ncclTeamTagRail {};
struct ncclCoopWarp {};
struct ncclGin_SignalInc {
  ncclGinSignal_t signal;
};
enum ncclGinResourceSharingMode { NCCL_GIN_RESOURCE_SHARING_CTA, NCCL_GIN_RESOURCE_SHARING_GPU };
constexpr int ncclGinOptFlagsAggregateRequests = 1;

struct ncclGin {
  __device__ ncclGin(const ncclDevComm_t&, int, ncclGinResourceSharingMode) {}
  __device__ void flush(ncclCoopWarp) {}
};
