# The Kunlunxin XPU library. It also builds on its own: cmake -S csrc/xpu -B build/xpu
cmake_minimum_required(VERSION 3.24)
if(NOT DEFINED PROJECT_NAME)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
  project(fd_ops_xpu LANGUAGES CXX)
endif()
set(FD_OPS_XRE_ROOT /usr/local/xpu CACHE PATH "Where the XPU runtime (XRE) is installed")
if(NOT EXISTS ${FD_OPS_XRE_ROOT}/include/xpu/runtime.h)
  message(FATAL_ERROR "${FD_OPS_XRE_ROOT}/include/xpu/runtime.h does not exist: "
                      "set FD_OPS_XRE_ROOT to the XPU runtime")
endif()

add_library(fd_ops_xpu SHARED api.cc memory.cc)
target_include_directories(fd_ops_xpu PRIVATE .. ../include)
target_include_directories(fd_ops_xpu SYSTEM PRIVATE ${FD_OPS_XRE_ROOT}/include)
set(folders ${FD_OPS_XRE_ROOT}/so ${FD_OPS_XRE_ROOT}/lib64 ${FD_OPS_XRE_ROOT}/lib)
target_link_directories(fd_ops_xpu PRIVATE ${folders})
target_link_libraries(fd_ops_xpu PRIVATE xpurt cudart)
set_target_properties(fd_ops_xpu PROPERTIES
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "${folders}")
