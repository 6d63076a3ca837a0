// The keys of one sequence's blocks. They are a stored format, which
// fd_ops/cache/manager/keys.py describes.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "common/error.h"

namespace fd::python {

// It shares the containers of a `KeyChain`, and so do its copies.
class Hasher {
 public:
  using Token = int32_t;

  // `origin` is the first block's parent. `images` has their fields, by block.
  Hasher(pybind11::function sha256, int64_t block_size, pybind11::bytearray packed,
         pybind11::dict images, pybind11::bytes origin, pybind11::list known)
      : sha256_(std::move(sha256)),
        stride_(block_size * sizeof(Token)),
        packed_(std::move(packed)),
        images_(std::move(images)),
        origin_(std::move(origin)),
        known_(std::move(known)) {
    require(0 < block_size && block_size <= INT64_MAX / 8, "a block cannot have ", block_size,
            " tokens");
  }

  const pybind11::list& known() const { return known_; }

  void append(const std::vector<Token>& tokens) {
    const size_t size = packed_.size(), more = tokens.size() * sizeof(Token);
    if (PyByteArray_Resize(packed_.ptr(), size + more)) throw pybind11::error_already_set();
    const auto* bytes = reinterpret_cast<const char*>(tokens.data());
    std::copy_n(bytes, more, PyByteArray_AS_STRING(packed_.ptr()) + size);
  }

  // Adds the key of the first block that has none.
  void hash_next() {
    static const pybind11::handle digest = PyUnicode_InternFromString("digest");
    known_.append(sha256_(next_fields()).attr(digest)());
  }

  // It hashes the blocks up to this one.
  pybind11::object key_of(size_t block) {
    while (known_.size() <= block) hash_next();
    return known_[block];
  }

  // Each sequence's last key and tokens are cache misses. This lets those of many overlap.
  void prefetch() const {
    __builtin_prefetch(parent().ptr());
    __builtin_prefetch(images_.ptr());
    __builtin_prefetch(PyByteArray_AS_STRING(packed_.ptr()) + packed_.size());
  }

 private:
  static constexpr size_t kHeaderBytes = 9;

  pybind11::handle parent() const {
    const ssize_t count = PyList_GET_SIZE(known_.ptr());
    return count ? PyList_GET_ITEM(known_.ptr(), count - 1) : origin_.ptr();
  }

  pybind11::bytes next_fields() const {
    const size_t block = known_.size();
    require(block < packed_.size() / stride_, "block ", block, " is not full");
    const std::string_view key = view(parent());
    const std::string_view rest = view(PyDict_GetItem(images_.ptr(), pybind11::int_(block).ptr()));
    pybind11::bytes fields(nullptr, 2 * kHeaderBytes + key.size() + stride_ + rest.size());
    char* end = put_field(PyBytes_AS_STRING(fields.ptr()), 'P', key);
    end = put_field(end, 'T', {PyByteArray_AS_STRING(packed_.ptr()) + block * stride_, stride_});
    std::copy(rest.begin(), rest.end(), end);
    return fields;
  }

  // Empty for a null handle.
  static std::string_view view(pybind11::handle bytes) {
    if (!bytes) return {};
    return pybind11::reinterpret_borrow<pybind11::bytes>(bytes);
  }

  // Returns where it ends.
  static char* put_field(char* at, char tag, std::string_view value) {
    *at++ = tag;
    for (int shift = 0; shift < 64; shift += 8) *at++ = value.size() >> shift;
    return std::copy(value.begin(), value.end(), at);
  }

  pybind11::function sha256_;
  size_t stride_;
  pybind11::bytearray packed_;
  pybind11::dict images_;
  pybind11::bytes origin_;
  pybind11::list known_;
};

}  // namespace fd::python
