// Takes the place of DeepEP's handle on NCCL: every peer's window is plain memory of this GPU.
#pragma once

#include <nccl_device.h>

#include <cstdint>

namespace deep_ep::comm {

struct NCCLGin {
  const ncclDevComm_t& nccl_dev_comm;
  const ncclWindow_t& nccl_window;

  __device__ NCCLGin(const ncclDevComm_t& comm, const ncclWindow_t& window, int,
                     ncclGinResourceSharingMode)
      : nccl_dev_comm(comm), nccl_window(window) {}

  template <class Team>
  __device__ bool is_nvlink_accessible(int) const {
    return true;
  }
  template <class Team, class T>
  __device__ T* get_sym_ptr(T* mine, int rank) const {
    char* window = nullptr;
#pragma unroll
    for (int p = 0; p < 8; ++p)  // an index would put the windows in local memory
      if (p == rank) window = nccl_dev_comm.windows[p];
    return reinterpret_cast<T*>(window + (reinterpret_cast<char*>(mine) - nccl_window));
  }
  template <class Team>
  __device__ void put_value(int64_t* mine, int64_t value, int rank, int = 0) const {
    asm volatile("st.relaxed.sys.global.s64 [%0], %1;" ::"l"(get_sym_ptr<Team>(mine, rank)),
                 "l"(value)
                 : "memory");
  }

  template <class Team, class... Any>
  __device__ void put(Any...) const {
    __trap();
  }
  template <class Team, class... Any>
  __device__ void signal(Any...) const {
    __trap();
  }
  template <class Team, int64_t kTimeout, class... Any>
  __device__ void wait_signal(Any...) const {
    __trap();
  }
};

}  // namespace deep_ep::comm
