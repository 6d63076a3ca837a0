cmake_minimum_required(VERSION 3.24)
project(fd_ops LANGUAGES CXX)

set(FD_OPS_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO (if a GPU is present)")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc csrc/include)

function(add_device kind)
  add_subdirectory(csrc/${kind})
  install(TARGETS fd_ops_${kind} LIBRARY DESTINATION fd_ops/lib)
endfunction()

# Sets `result` if this machine has both an NVIDIA GPU and a compiler for it.
function(detect_cuda result)
  set(${result} OFF PARENT_SCOPE)
  execute_process(COMMAND nvidia-smi -L OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(NOT gpus MATCHES "GPU [0-9]")
    return()
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(${result} ON PARENT_SCOPE)
  else()
    message(WARNING "A GPU is present but nvcc is not on PATH: building for the CPU only")
  endif()
endfunction()

add_subdirectory(csrc/core)
add_subdirectory(csrc/python)
add_device(cpu)

set(with_cuda ${FD_OPS_CUDA})
if(FD_OPS_CUDA STREQUAL "AUTO")
  detect_cuda(with_cuda)
endif()
if(with_cuda)
  enable_language(CUDA)
  add_device(cuda)
endif()

# A wheel carries what a checkout has beside the packages: the runner's configuration, and the
# source of the Paddle shim, which is compiled against the Paddle that the user has.
if(SKBUILD_STATE STREQUAL "wheel")
  install(DIRECTORY conf DESTINATION runner PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY csrc/common csrc/core csrc/include DESTINATION fd_ops/csrc
          FILES_MATCHING PATTERN "*.h")
  install(DIRECTORY csrc/paddle DESTINATION fd_ops/csrc)
endif()
