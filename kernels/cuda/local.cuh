// For kernels that involve no peer.
#pragma once

#include "numbers.cuh"

// A kernel takes one struct of 8-byte fields, which Python fills in order.
#define KERNEL(name, ...) \
  struct name##_args {    \
    __VA_ARGS__           \
  };                      \
  extern "C" __global__ void name(const name##_args args)

#define FOR_ITEMS(item, count)                                                \
  for (u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x; item < (count); \
       item += u64(gridDim.x) * blockDim.x)
