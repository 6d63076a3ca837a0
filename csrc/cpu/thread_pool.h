// The library's own threads. OpenMP's would spin against a framework's, and do not survive fork.
#pragma once

#include <cstdint>
#include <functional>

namespace fd::cpu {

// How many threads, the caller included, are worth waking for about `work` multiply-adds.
int threads_for(double work);

// Calls body(i) for each i below `count`, starting them in order, on the caller and at most
// `threads` - 1 workers. Callers that need workers take turns. Rethrows the first exception.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& body);

}  // namespace fd::cpu
