cmake_minimum_required(VERSION 3.18)
project(unicomm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# A fused multiply-add rounds differently, and results must not depend on the CPU.
set(KERNEL_OPTIONS -O3 -ffp-contract=off -Wall -Wextra -Wno-psabi)

nanobind_add_module(_native NOMINSIZE kernels/core/module.cpp)
nanobind_add_module(_engine NOMINSIZE
  kernels/cpu/shm_module.cpp kernels/cpu/collectives.cpp kernels/cpu/mailbox.cpp
  kernels/cpu/routing.cpp kernels/cpu/threads.cpp kernels/cpu/dispatch.cpp)
target_compile_options(_native PRIVATE ${KERNEL_OPTIONS})
target_compile_options(_engine PRIVATE ${KERNEL_OPTIONS})
target_include_directories(_engine PRIVATE kernels/core)

# arithmetic.cpp is built once per instruction set; dispatch.cpp picks one at run time.
function(add_math name)
  add_library(math_${name} OBJECT kernels/cpu/arithmetic.cpp)
  target_compile_definitions(math_${name} PRIVATE MATH_TABLE=${name}_math)
  target_compile_options(math_${name} PRIVATE ${KERNEL_OPTIONS} ${ARGN})
  target_link_libraries(_engine PRIVATE math_${name})
endfunction()

add_math(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_math(avx2 -mavx2 -mf16c)
  add_math(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -Wno-maybe-uninitialized)
endif()

install(TARGETS _native LIBRARY DESTINATION unicomm)
install(TARGETS _engine LIBRARY DESTINATION unicomm_shm)
install(DIRECTORY kernels/cuda/ DESTINATION unicomm_cuda/sources)
