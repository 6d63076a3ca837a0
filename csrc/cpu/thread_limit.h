// How many threads the library may use.
#pragma once

namespace fd::cpu {

// FD_OPS_NUM_THREADS if set, otherwise the CPUs that the affinity mask and the cgroup quota allow.
int thread_limit();

}  // namespace fd::cpu
