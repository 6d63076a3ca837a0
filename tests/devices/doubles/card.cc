#include "card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <string>

namespace card {
namespace {

// Each is a file in memory, so that another process can map it.
struct Allocation {
  size_t bytes;
  int file;  // -1 if it belongs to another process
};

std::recursive_mutex mutex;
std::map<char*, Allocation, std::less<>> allocations;
std::map<std::string, int> calls;
std::set<std::string> failing;

char* map(int file, size_t bytes, bool own) {
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (!own || base == MAP_FAILED) close(file);
  if (base == MAP_FAILED) return nullptr;
  const std::lock_guard lock(mutex);
  allocations[static_cast<char*>(base)] = {bytes, own ? file : -1};
  return static_cast<char*>(base);
}

}  // namespace

Range range_of(const void* address) {
  const std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(static_cast<const char*>(address));
  if (found == allocations.begin()) return {};
  const auto& [base, allocation] = *--found;
  return address < base + allocation.bytes ? Range{base, allocation.bytes} : Range{};
}

bool holds(const void* address, size_t bytes) {
  const Range range = range_of(address);
  return range.base && static_cast<const char*>(address) + bytes <= range.base + range.bytes;
}

bool export_handle(const void* address, Handle* handle) {
  const std::lock_guard lock(mutex);
  const Range range = range_of(address);
  if (!range.base || allocations[range.base].file < 0) return false;
  const uint64_t offset = static_cast<const char*>(address) - range.base;
  *handle = {getpid(), allocations[range.base].file, range.bytes, offset};
  return true;
}

void* open_handle(const Handle& handle) {
  if (handle.process == getpid()) return nullptr;
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  char* base = map(open(path.c_str(), O_RDWR), handle.bytes, false);
  return base ? base + handle.offset : nullptr;
}

int& current() {
  thread_local int device = 0;
  return device;
}

bool refuses(const char* function) {
  const std::lock_guard lock(mutex);
  ++calls[function];
  return failing.erase(function);
}

}  // namespace card

void* card_allocate(size_t bytes) {
  const int file = memfd_create("card", MFD_CLOEXEC);
  return ftruncate(file, bytes) == 0 ? card::map(file, bytes, true) : nullptr;
}

bool card_free(void* address) {
  const std::lock_guard lock(card::mutex);
  const card::Range range = card::range_of(address);
  if (!range.base) return false;
  close(card::allocations.extract(range.base).mapped().file);
  return munmap(range.base, range.bytes) == 0;
}

int card_calls(const char* function) {
  const std::lock_guard lock(card::mutex);
  return card::calls[function];
}

void card_fail_next(const char* function) {
  const std::lock_guard lock(card::mutex);
  card::failing.insert(function);
}
