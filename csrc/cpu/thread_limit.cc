#include "cpu/thread_limit.h"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>
#include <thread>

#include "common/error.h"

namespace fd::cpu {
namespace {

constexpr int kMaxThreads = 1024;

int requested_threads(std::string_view text) {
  int threads = 0;
  const char* end = text.data() + text.size();
  const bool whole = std::from_chars(text.data(), end, threads).ptr == end;
  require(whole && threads >= 1 && threads <= kMaxThreads,
          "FD_OPS_NUM_THREADS: expected a whole number from 1 to ", kMaxThreads, ", got '", text,
          "'");
  return threads;
}

int affinity_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
  return static_cast<int>(std::thread::hardware_concurrency());
}

// The quota of one cgroup in CPUs. Without one the files are missing, or hold "max" or -1.
double quota_of(const std::string& folder) {
  double quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kMaxThreads;
}

// The tightest quota among this process's cgroups, version 1 or 2, and their ancestors.
double cgroup_cpus() {
  double cpus = kMaxThreads;
  std::ifstream groups("/proc/self/cgroup");
  std::string id, controllers, path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool has_cpu = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !has_cpu) continue;
    const std::string mount = has_cpu ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup";
    cpus = std::min(cpus, quota_of(mount));
    for (size_t slash; (slash = path.rfind('/')) != std::string::npos; path.resize(slash)) {
      cpus = std::min(cpus, quota_of(mount + path));
    }
  }
  return cpus;
}

}  // namespace

int thread_limit() {
  const char* requested = std::getenv("FD_OPS_NUM_THREADS");
  if (requested && *requested) return requested_threads(requested);
  return std::max(1, std::min(affinity_cpus(), static_cast<int>(std::ceil(cgroup_cpus()))));
}

}  // namespace fd::cpu
