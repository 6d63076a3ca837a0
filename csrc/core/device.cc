#include "core/device.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <mutex>
#include <sstream>

#include "common/error.h"

namespace fd::core {
namespace {

struct KindInfo {
  const char* name;
  const char* build_option;
};

// In the order of DeviceKind.
constexpr KindInfo kKinds[] = {{"cpu", "a C++ compiler"},
                               {"cuda", "FD_OPS_CUDA=ON and nvcc on PATH"},
                               {"xpu", "FD_OPS_XPU=ON"},
                               {"iluvatar", "FD_OPS_ILUVATAR=ON"}};

std::atomic<Device*> devices[std::size(kKinds)];

const KindInfo& info(DeviceKind kind) { return kKinds[static_cast<int>(kind)]; }

std::string own_folder() {
  Dl_info self{};
  dladdr(kKinds, &self);
  const std::string path = self.dli_fname;
  return path.substr(0, path.rfind('/') + 1);
}

std::string library_path(DeviceKind kind) {
  return own_folder() + "libfd_ops_" + name_of(kind) + ".so";
}

const FdDeviceApi& load(DeviceKind kind, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "fd_device_api") : nullptr;
  if (!entry) fail(FD_DEVICE_ERROR, "cannot load the ", name_of(kind), " library: ", dlerror());
  const FdDeviceApi& api = *reinterpret_cast<decltype(&fd_device_api)>(entry)();
  if (api.abi_version != FD_ABI_VERSION) {
    fail(FD_DEVICE_ERROR, path, " has ABI version ", api.abi_version, " but the package expects ",
         FD_ABI_VERSION, ": build it again");
  }
  return api;
}

}  // namespace

const char* name_of(DeviceKind kind) { return info(kind).name; }

DeviceKind device_kind(std::string_view name) {
  for (size_t i = 0; i < std::size(kKinds); ++i) {
    if (name == kKinds[i].name) return static_cast<DeviceKind>(i);
  }
  fail(FD_INVALID_ARGUMENT, "the device must be cpu, cuda, xpu or iluvatar, got ", name);
}

std::ostream& operator<<(std::ostream& stream, const Place& place) {
  stream << name_of(place.kind);
  return place.kind == DeviceKind::kCpu ? stream : stream << ':' << place.index;
}

bool Device::is_built(DeviceKind kind) {
  return devices[static_cast<int>(kind)] || access(library_path(kind).c_str(), F_OK) == 0;
}

Device& Device::get(DeviceKind kind) {
  if (Device* device = devices[static_cast<int>(kind)]) return *device;
  require(is_built(kind), "this installation of fd-ops has no library for ", name_of(kind),
          " devices: install it again with ", info(kind).build_option);
  return get(kind, library_path(kind));
}

Device& Device::get(DeviceKind kind, const std::string& path) {
  static std::mutex loading;
  const std::lock_guard lock(loading);
  std::atomic<Device*>& device = devices[static_cast<int>(kind)];
  if (!device) device = new Device(load(kind, path));
  return *device;
}

void Device::check(FdStatus status) const {
  if (status != FD_OK) throw Error(status, api_.last_error());
}

void Device::note_use(int32_t index) {
  require(index >= 0 && index < kMaxCards, "there is no device with index ", index);
  used_[index].store(true, std::memory_order_relaxed);
}

std::vector<Place> Device::used_places() {
  std::vector<Place> places;
  for (size_t kind = 0; kind < std::size(kKinds); ++kind) {
    const Device* device = devices[kind];
    for (int32_t index = 0; device && index < kMaxCards; ++index) {
      if (device->used_[index]) places.push_back({static_cast<DeviceKind>(kind), index});
    }
  }
  return places;
}

std::vector<std::string> Device::kernel_sets() const {
  std::vector<std::string> names;
  std::istringstream list(api_.kernel_sets());
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return names;
}

void Device::select_kernels(const std::string& name) {
  check(api_.select_kernels(name.c_str()));
  const std::vector<std::string> names = kernel_sets();
  selected_kernels_ = std::find(names.begin(), names.end(), name) - names.begin();
}

}  // namespace fd::core
