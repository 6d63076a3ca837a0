// The device libraries, each loaded at first use from the folder of this library.
#pragma once

#include <atomic>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "fd_ops/device_api.h"

namespace fd::core {

enum class DeviceKind : int32_t { kCpu, kCuda, kXpu, kIluvatar };

const char* name_of(DeviceKind kind);
DeviceKind device_kind(std::string_view name);

// Where a tensor lives. The CPU's index is 0.
struct Place {
  DeviceKind kind = DeviceKind::kCpu;
  int32_t index = 0;

  bool operator==(const Place& other) const { return kind == other.kind && index == other.index; }
};

std::ostream& operator<<(std::ostream& stream, const Place& place);

// A loaded library. It is never unloaded, and any thread may use it.
class Device {
 public:
  static bool is_built(DeviceKind kind);
  // Throws, with the remedy, if the library is not built or cannot be loaded.
  static Device& get(DeviceKind kind);
  // Takes the library at `path`, unless the kind has one loaded. That is how tests use stand-ins.
  static Device& get(DeviceKind kind, const std::string& path);

  const FdDeviceApi& api() const { return api_; }
  // Throws fd::Error with the library's message unless `status` is FD_OK.
  void check(FdStatus status) const;

  std::vector<std::string> kernel_sets() const;
  void select_kernels(const std::string& name);
  // The position in kernel_sets() of the set in use.
  int32_t selected_kernels() const { return selected_kernels_; }

  // The cards on which an op has run, and whose kernels may thus have flagged an error.
  void note_use(int32_t index);
  static std::vector<Place> used_places();

 private:
  static constexpr int32_t kMaxCards = 256;

  explicit Device(const FdDeviceApi& api) : api_(api) {}

  const FdDeviceApi& api_;
  std::atomic<int32_t> selected_kernels_{0};
  std::atomic<bool> used_[kMaxCards] = {};
};

}  // namespace fd::core
