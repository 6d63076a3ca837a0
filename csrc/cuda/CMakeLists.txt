# The CUDA library. It also builds on its own: cmake -S csrc/cuda -B build/cuda
cmake_minimum_required(VERSION 3.24)
set(FD_OPS_CUDA_ARCHS "80;90a" CACHE STRING "GPU architectures to compile for; 90a adds the Hopper kernels")
if(NOT DEFINED PROJECT_NAME)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
  project(fd_ops_cuda LANGUAGES CXX)
endif()

# The first architecture is embedded as PTX too, so that later cards can run it.
list(TRANSFORM FD_OPS_CUDA_ARCHS APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(GET FD_OPS_CUDA_ARCHS 0 first_arch)
if(NOT first_arch MATCHES "a$")
  list(APPEND CMAKE_CUDA_ARCHITECTURES "${first_arch}-virtual")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.3)
  message(FATAL_ERROR "fd-ops needs CUDA 12.3 or later, and ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Put a newer nvcc on PATH, or build with FD_OPS_CUDA=OFF.")
endif()
set(hopper 0)
if("90a" IN_LIST FD_OPS_CUDA_ARCHS)
  set(hopper 1)
endif()

function(fd_cuda_settings target)
  target_include_directories(${target} PRIVATE .. ../include)
  target_compile_definitions(${target} PRIVATE FD_OPS_HOPPER=${hopper})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xptxas=-warn-spills)
  set_target_properties(${target} PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
endfunction()

# One small unit for each instance of a kernel, so that they compile in parallel.
function(fd_add_instance kernel type head_dim format)
  set(unit "${CMAKE_CURRENT_BINARY_DIR}/${kernel}_${type}_${head_dim}_${format}.cu")
  configure_file(attention/${kernel}/instance.cu.in "${unit}" @ONLY)
  set(${kernel}_units ${${kernel}_units} "${unit}" PARENT_SCOPE)
endfunction()

foreach(type bf16 fp16)
  foreach(head_dim 64 96 128 256 576)
    foreach(format Plain Fp8)
      fd_add_instance(sm80 ${type} ${head_dim} ${format})
      fd_add_instance(sm90 ${type} ${head_dim} ${format})
    endforeach()
  endforeach()
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cu attention/*.cu attention/planner/*.cu)
add_library(fd_ops_cuda SHARED ${sources} ${sm80_units})
fd_cuda_settings(fd_ops_cuda)
set_target_properties(fd_ops_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)

if(hopper)
  add_library(fd_ops_hopper OBJECT ${sm90_units})
  fd_cuda_settings(fd_ops_hopper)
  set_target_properties(fd_ops_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(fd_ops_cuda PRIVATE fd_ops_hopper)
endif()
