#include "core/loan.h"

#include "common/error.h"

namespace fd::core {
namespace {

thread_local std::shared_ptr<void> offered;

}  // namespace

void offer_loan(std::shared_ptr<void> memory) { offered = std::move(memory); }

std::shared_ptr<void> take_loan() {
  require(offered != nullptr, "no memory was offered to wrap");
  return std::move(offered);
}

}  // namespace fd::core
