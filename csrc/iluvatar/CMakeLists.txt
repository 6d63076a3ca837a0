# The Iluvatar library. It also builds on its own: cmake -S csrc/iluvatar -B build/iluvatar
cmake_minimum_required(VERSION 3.24)
if(NOT DEFINED PROJECT_NAME)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
  project(fd_ops_iluvatar LANGUAGES CXX)
endif()
set(FD_OPS_COREX_ROOT /usr/local/corex CACHE PATH "Where the CoreX SDK is installed")
set(FD_OPS_COREX_ARCH ivcore11 CACHE STRING "The Iluvatar architecture to compile for")
set(FD_OPS_ILUVATAR_STAND_IN "" CACHE STRING
    "An NVIDIA architecture, such as 90, for which nvcc compiles the same source instead")

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/..)
set(sources iluvatar/api.cu iluvatar/attention.cu iluvatar/write_cache.cu
            cuda/copy_blocks.cu cuda/fault.cu cuda/memory.cu)
set(ixinfer 0)
if(NOT FD_OPS_ILUVATAR_STAND_IN AND EXISTS ${FD_OPS_COREX_ROOT}/include/ixinfer.h)
  set(ixinfer 1)
  list(APPEND sources iluvatar/ixinfer.cu)
endif()
list(TRANSFORM sources PREPEND ${csrc}/)
set(flags -DFD_OPS_ILUVATAR -DFD_OPS_IXINFER=${ixinfer} -I${csrc} -I${csrc}/include)

# Neither compiler may fuse a multiplication and an addition of its own accord: every device stores
# the same bits (write_cache.h).
if(FD_OPS_ILUVATAR_STAND_IN)
  set(CMAKE_CUDA_ARCHITECTURES ${FD_OPS_ILUVATAR_STAND_IN}-real)
  enable_language(CUDA)
  add_library(fd_ops_iluvatar SHARED ${sources})
  target_compile_options(fd_ops_iluvatar PRIVATE ${flags} -fmad=false -Xptxas=-warn-spills)
  set_target_properties(fd_ops_iluvatar PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  return()
endif()

# CMake does not know CoreX's compiler, so its commands are spelled out.
set(compiler ${FD_OPS_COREX_ROOT}/bin/clang++)
if(NOT EXISTS ${compiler})
  message(FATAL_ERROR "${compiler} does not exist: set FD_OPS_COREX_ROOT to the CoreX SDK")
endif()
foreach(source ${sources})
  cmake_path(GET source STEM name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMAND ${compiler} -x ivcore --cuda-gpu-arch=${FD_OPS_COREX_ARCH}
            --cuda-path=${FD_OPS_COREX_ROOT} -std=c++17 -O3 -ffp-contract=off -fPIC
            -fvisibility=hidden ${flags} -MD -MF ${object}.d -c ${source} -o ${object})
  list(APPEND objects ${object})
endforeach()
add_library(fd_ops_iluvatar SHARED ${objects})
set_target_properties(fd_ops_iluvatar PROPERTIES
  LINKER_LANGUAGE CXX INSTALL_RPATH ${FD_OPS_COREX_ROOT}/lib64)
target_link_directories(fd_ops_iluvatar PRIVATE ${FD_OPS_COREX_ROOT}/lib64)
target_link_libraries(fd_ops_iluvatar PRIVATE cudart cuda $<$<BOOL:${ixinfer}>:cuinfer>)
