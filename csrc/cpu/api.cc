// The CPU's function table, and the choice of kernels for this machine.
#include <atomic>
#include <string>
#include <vector>

#include "common/error.h"
#include "cpu/memory.h"
#include "cpu/ops.h"
#include "fd_ops/device_api.h"

#ifdef FD_AMX_KERNELS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fd::cpu {
namespace {

// Scheduling takes microseconds here, so every call does its own and a plan holds nothing.
constexpr int64_t kPlanBytes = 16;

#ifdef FD_AMX_KERNELS
// Whether the CPU has AMX and Linux lets us use it. That then holds for every thread, and for
// forked children. The numbers are missing from older headers.
bool request_amx() {
  constexpr unsigned kBf16AndInt8 = 1 << 22 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndInt8) == kBf16AndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Best first. The features are those that CMakeLists.txt compiles each set with.
std::vector<const KernelSet*> supported_sets() {
  std::vector<const KernelSet*> sets;
#ifdef FD_X86_KERNELS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512::kKernels);
#ifdef FD_BF16_KERNELS
    // Intel's CPUs form fewer products a cycle in bfloat16 than in float32.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
      sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), &avx512::kBf16Kernels);
    }
#endif
#ifdef FD_AMX_KERNELS
    if (__builtin_cpu_supports("avx512bf16") && request_amx()) {
      sets.insert(sets.begin(), &avx512::kAmxKernels);
    }
#endif
  }
  // Every CPU with these two has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&avx2::kKernels);
  }
#endif
  sets.push_back(&portable::kKernels);
  return sets;
}

std::string names_of(const std::vector<const KernelSet*>& sets) {
  std::string names;
  for (const KernelSet* set : sets) names.append(names.empty() ? "" : ",").append(set->name);
  return names;
}

const std::vector<const KernelSet*> kSets = supported_sets();
const std::string kSetNames = names_of(kSets);
std::atomic<const KernelSet*> selected{kSets.front()};

void select_kernels(const std::string& name) {
  for (const KernelSet* set : kSets) {
    if (name == set->name) {
      selected = set;
      return;
    }
  }
  fail(FD_INVALID_ARGUMENT, "kernel set: expected one that this CPU runs (", kSetNames, "), got '",
       name, "'");
}

FdDeviceApi make_api() {
  FdDeviceApi api{};
  api.abi_version = FD_ABI_VERSION;
  api.last_error = last_error;
  api.device_count = [](int32_t* count) { return guarded([&] { *count = 1; }); };
  api.kernel_sets = [] { return kSetNames.c_str(); };
  api.select_kernels = [](const char* name) { return guarded([&] { select_kernels(name); }); };
  api.write_cache = [](const FdWriteCacheParams* p) {
    return guarded([&] { write_cache(*selected, *p); });
  };
  api.plan_bytes = [](const FdAttentionParams* p, int64_t* bytes) {
    *bytes = kPlanBytes;
    return guarded([&] { check_attention_limits(*p); });
  };
  api.plan_attention = [](const FdAttentionParams* p) {
    return guarded([&] { check_attention_limits(*p); });
  };
  api.attention = [](const FdAttentionParams* p) {
    return guarded([&] { attention(*selected, *p); });
  };
  api.check_errors = [](FdQueue) { return FD_OK; };  // the ops have reported theirs already
  api.memory = memory_api();
  api.move_tokens = [](const FdMoveTokensParams* p) { return guarded([&] { move_tokens(*p); }); };
  api.merge_attention = [](const FdMergeAttentionParams* p) {
    return guarded([&] { merge_attention(*selected, *p); });
  };
  api.select_tokens = [](const FdSelectTokensParams* p) {
    return guarded([&] { select_tokens(*selected, *p); });
  };
  api.select_tokens_scratch = [](const FdSelectTokensParams* p, int64_t* bytes) {
    return guarded([&] { *bytes = select_tokens_scratch(*p); });
  };
  api.sparse_attention = [](const FdSparseAttentionParams* p) {
    return guarded([&] { sparse_attention(*selected, *p); });
  };
  api.sparse_attention_scratch = [](const FdSparseAttentionParams* p, int64_t* bytes) {
    return guarded([&] { *bytes = sparse_attention_scratch(*p); });
  };
  return api;
}

const FdDeviceApi kApi = make_api();

}  // namespace
}  // namespace fd::cpu

const FdDeviceApi* fd_device_api(void) { return &fd::cpu::kApi; }
