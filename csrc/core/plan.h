// The size of a plan, and the check that a call is the one it was made for.
#pragma once

#include "core/ops.h"

namespace fd::core {

constexpr int64_t kPlanAlignment = 16;

// Never 0, so that a plan always has memory.
int64_t plan_bytes(const Launch& launch);

PlanSignature signature_of(const Launch& launch, Place place);

// Throws with the first difference.
void require_signature(const PlanSignature& planned, const PlanSignature& called);

}  // namespace fd::core
