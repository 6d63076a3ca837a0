add_library(fd_ops_cpu SHARED
  api.cc
  attention.cc
  memory.cc
  merge_attention.cc
  move_tokens.cc
  schedule.cc
  select_tokens.cc
  sparse_attention.cc
  thread_limit.cc
  thread_pool.cc
  write_cache.cc
)
find_package(Threads REQUIRED)
target_link_libraries(fd_ops_cpu PRIVATE Threads::Threads rt)
# Worker threads live as long as the process, so their code must too.
target_link_options(fd_ops_cpu PRIVATE LINKER:-z,nodelete)

# Compiles the kernels for one instruction set. The compiler may not fuse multiplies and adds on
# its own: write_cache's bits, and deterministic attention's, depend on where that happens.
function(fd_add_cpu_kernels name lanes)
  set(target fd_ops_cpu_${name})
  add_library(${target} OBJECT kernels/kernels.cc)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden INTERPROCEDURAL_OPTIMIZATION OFF)
  target_compile_definitions(${target} PRIVATE FD_ISA=${name} FD_LANES=${lanes})
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(fd_ops_cpu PRIVATE ${target})
endfunction()

fd_add_cpu_kernels(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  fd_add_cpu_kernels(avx2 8 -mavx2 -mfma -mf16c)
  fd_add_cpu_kernels(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(fd_ops_cpu PRIVATE FD_X86_KERNELS)

  # The avx512_bf16 and amx sets are variations inside avx512's object. Older toolchains go without.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[
    int main() {
      asm("vdpbf16ps %zmm0, %zmm1, %zmm2");
      return __builtin_cpu_supports("avx512bf16");
    }]] FD_HAVE_AVX512_BF16)
  if(FD_HAVE_AVX512_BF16)
    target_compile_definitions(fd_ops_cpu PRIVATE FD_BF16_KERNELS)
    target_compile_definitions(fd_ops_cpu_avx512 PRIVATE FD_BF16_KERNELS)
  endif()
  check_cxx_source_compiles([[int main() { asm("tdpbf16ps %tmm0, %tmm1, %tmm2"); }]] FD_HAVE_AMX)
  if(FD_HAVE_AVX512_BF16 AND FD_HAVE_AMX)
    target_compile_definitions(fd_ops_cpu PRIVATE FD_AMX_KERNELS)
    target_compile_definitions(fd_ops_cpu_avx512 PRIVATE FD_AMX_KERNELS)
  endif()
endif()
