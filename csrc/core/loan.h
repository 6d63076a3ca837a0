// Memory on its way from Python to the Paddle shim, which makes a tensor of it. It goes this way
// round, and not as an op's attribute, so that no saved model can name an address.
#pragma once

#include <memory>

namespace fd::core {

// Holds the memory for this thread's next take_loan. The last copy's end releases its owner.
void offer_loan(std::shared_ptr<void> memory);
// Throws if there is none.
std::shared_ptr<void> take_loan();

}  // namespace fd::core
