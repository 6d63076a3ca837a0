// Whether strided tensors share bytes. Views of one buffer interleave in many ways without doing
// so.
//
// No stride may be negative. The answers are exact, except that strides so irregular that a search
// of a million steps cannot decide count as an overlap.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/tensor.h"

namespace fd::core {

bool overlap(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

// Two of the tensors that overlap, if any do. None may be empty. The layers of a model take about
// linear time, however they are nested.
std::optional<std::pair<const Tensor*, const Tensor*>> find_overlap(
    const std::vector<const Tensor*>& tensors);

}  // namespace fd::core
