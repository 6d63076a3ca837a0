// The floating-point mode of the kernels, whatever a framework has set for the thread.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace fd::cpu {

// Whether results below FLT_MIN may become zero. Intel CPUs take over 100 cycles to produce one.
enum class Underflow { kGradual, kMayFlush };

// Rounds to nearest and masks exceptions until the end of the scope.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __x86_64__
  explicit FloatMode(Underflow underflow) : saved_(_mm_getcsr()) {
    _mm_setcsr(_MM_MASK_MASK | (underflow == Underflow::kMayFlush ? _MM_FLUSH_ZERO_ON : 0));
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  explicit FloatMode(Underflow) {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace fd::cpu
