#include "core/overlap.h"

#include <algorithm>

namespace fd::core {
namespace {

constexpr int64_t kMostSteps = 1 << 20;

// The byte offsets 0, stride, ..., last * stride.
struct Term {
  int64_t stride, last;
};

// The sums of one offset from each term.
class Offsets {
 public:
  Offsets() = default;
  // Of every byte of a tensor that is not empty.
  explicit Offsets(const Tensor& tensor) {
    const int64_t size = size_of(tensor.dtype);
    add({1, size - 1});
    for (int i = tensor.rank - 1; i >= 0; --i) add({tensor.strides[i] * size, tensor.shape[i] - 1});
  }

  void add(Term term) {
    if (term.stride == 0 || term.last == 0) return;
    int i = count_++;
    for (; i > 0 && terms_[i - 1].stride > term.stride; --i) terms_[i] = terms_[i - 1];
    terms_[i] = term;
    largest_ += term.stride * term.last;
  }

  void add(const Offsets& other) {
    for (int i = 0; i < other.count_; ++i) add(other.terms_[i]);
  }

  bool has_terms() const { return count_ > 0; }
  int64_t largest() const { return largest_; }
  int64_t outer_stride() const { return count_ ? terms_[count_ - 1].stride : 0; }

  Term pop_outer() {
    const Term term = terms_[--count_];
    largest_ -= term.stride * term.last;
    return term;
  }

  bool contains(int64_t offset) const {
    int64_t steps = 0;
    return offset >= 0 && offset <= largest_ && joined().search(offset, steps);
  }

 private:
  // The same sums in fewer terms: one that continues the term before it is made part of that.
  Offsets joined() const {
    Offsets result;
    for (int i = 0; i < count_; ++i) {
      Term term = terms_[i];
      if (i > 0) {
        const Term inner = result.terms_[result.count_ - 1];
        if (term.stride <= inner.stride * (inner.last + 1) && term.stride % inner.stride == 0) {
          result.pop_outer();
          term = {inner.stride, inner.last + term.last * (term.stride / inner.stride)};
        }
      }
      result.add(term);
    }
    return result;
  }

  // Tries each outer offset that leaves the other terms a rest within their reach. Where axes nest,
  // there are at most two.
  bool search(int64_t offset, int64_t& steps) const {
    if (count_ == 0) return offset == 0;
    Offsets inner = *this;
    const Term outer = inner.pop_outer();
    for (int64_t i = std::min(outer.last, offset / outer.stride); i >= 0; --i) {
      const int64_t rest = offset - i * outer.stride;
      if (rest > inner.largest_) break;
      if (++steps > kMostSteps || inner.search(rest, steps)) return true;
    }
    return false;
  }

  Term terms_[2 * (kMaxRank + 1)];  // by rising stride; room for two tensors
  int count_ = 0;
  int64_t largest_ = 0;
};

int64_t address_of(const Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.data); }

int64_t end_of(const Tensor& tensor) {
  int64_t last = 0;
  for (int i = 0; i < tensor.rank; ++i) last += (tensor.shape[i] - 1) * tensor.strides[i];
  return address_of(tensor) + (last + 1) * size_of(tensor.dtype);
}

// Whether an offset of `a` is `gap` more than one of `b`. Counting b's from its end makes that a
// single sum.
bool meet(Offsets a, const Offsets& b, int64_t gap) {
  a.add(b);
  return a.contains(gap + b.largest());
}

// Where a tensor lies, in memory or within one period of it.
struct Footprint {
  const Tensor* tensor;
  int64_t start;
  Offsets offsets;

  int64_t end() const { return start + offsets.largest() + 1; }
};

using Footprints = std::vector<Footprint>::iterator;
using Found = std::optional<std::pair<const Tensor*, const Tensor*>>;

// Takes sorted footprints modulo their largest stride: from a pool to a page, or from a page to a
// row. Bytes that were shared still are. False if a footprint does not fit into one period.
bool fold(Footprints first, Footprints last) {
  int64_t period = 0;
  for (auto it = first; it != last; ++it) period = std::max(period, it->offsets.outer_stride());
  if (period == 0) return false;
  const int64_t origin = first->start;
  for (auto it = first; it != last; ++it) {
    if (it->offsets.outer_stride() == period) it->offsets.pop_outer();
    it->start = (it->start - origin) % period;
    if (it->end() > period) return false;
  }
  return true;
}

Found compare_all(Footprints first, Footprints last) {
  for (auto a = first; a != last; ++a) {
    for (auto b = a + 1; b != last; ++b) {
      if (overlap(*a->tensor, *b->tensor)) return std::pair(a->tensor, b->tensor);
    }
  }
  return {};
}

// Only tensors within one chain of intersecting extents can overlap.
Found sweep(Footprints first, Footprints last) {
  std::stable_sort(first, last, [](const auto& a, const auto& b) { return a.start < b.start; });
  for (auto next = first; first != last; first = next) {
    for (int64_t end = first->end(); next != last && next->start < end; ++next) {
      end = std::max(end, next->end());
    }
    const bool folded = next - first > 2 && fold(first, next);
    if (const Found found = folded ? sweep(first, next) : compare_all(first, next)) return found;
  }
  return {};
}

}  // namespace

bool overlap(const Tensor& a, const Tensor& b) {
  if (address_of(a) >= end_of(b) || address_of(b) >= end_of(a) || a.empty() || b.empty()) {
    return false;
  }
  return meet(Offsets(a), Offsets(b), address_of(b) - address_of(a));
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.empty()) return false;
  for (int i = 0; i < tensor.rank; ++i) {
    if (tensor.strides[i] == 0) return true;  // an axis of size 1 has the row-major stride
  }
  // Two indices of one byte differ in some outermost axis: compare its first slice with the others.
  for (Offsets slice(tensor); slice.has_terms();) {
    const Term axis = slice.pop_outer();
    if (axis.stride > slice.largest()) continue;
    Offsets others = slice;
    others.add({axis.stride, axis.last - 1});
    if (meet(slice, others, axis.stride)) return true;
  }
  return false;
}

Found find_overlap(const std::vector<const Tensor*>& tensors) {
  std::vector<Footprint> footprints;
  footprints.reserve(tensors.size());
  for (const Tensor* t : tensors) footprints.push_back({t, address_of(*t), Offsets(*t)});
  return sweep(footprints.begin(), footprints.end());
}

}  // namespace fd::core
