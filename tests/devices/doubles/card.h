// The card behind both doubles: its memory, and a record of calls that tests can read and break.
#pragma once

#include <cstddef>
#include <cstdint>

namespace card {

constexpr int kCount = 2;

struct Range {
  char* base = nullptr;  // null outside device memory
  size_t bytes = 0;
};

// Names memory of another process.
struct Handle {
  int32_t process, file;
  uint64_t bytes, offset;
};

Range range_of(const void* address);
bool holds(const void* address, size_t bytes);
// These two fail, as the vendors' do, for memory that is not this process's and for its own.
bool export_handle(const void* address, Handle* handle);
void* open_handle(const Handle& handle);

// This thread's device.
int& current();
// Counts a call of the vendor's function, and says whether a test wants it to fail.
bool refuses(const char* function);

}  // namespace card

extern "C" {
void* card_allocate(size_t bytes);
bool card_free(void* address);  // also what open_handle mapped
int card_calls(const char* function);
void card_fail_next(const char* function);
}
