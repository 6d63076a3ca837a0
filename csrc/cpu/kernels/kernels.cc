// Compiled once per instruction set, into the namespace FD_ISA.
//
// Nothing included from here may use the C++ standard library: its inline functions would be
// compiled with this file's instructions, and the linker could hand that copy to any caller.
#include "cpu/kernels/attend.h"
#include "cpu/kernels/parts.h"
#include "cpu/kernels/score.h"
#include "cpu/kernels/write.h"
#ifdef FD_AMX_KERNELS
#include "cpu/kernels/amx.h"
#endif

#define FD_QUOTE(name) #name
#define FD_NAME_OF(name) FD_QUOTE(name)

namespace fd::cpu::FD_ISA {

template <typename Operands, typename ForScores = Operands>
constexpr KernelSet make_set(const char* name) {
  return {name, attend<Operands>, merge, finish, write_token, add_parts, score<ForScores>};
}

// Constants, so that loading the library runs none of this file's instructions.
constexpr KernelSet kKernels = make_set<Singles>(FD_NAME_OF(FD_ISA));
#ifdef FD_BF16_KERNELS
constexpr KernelSet kBf16Kernels = make_set<Twins>(FD_NAME_OF(FD_ISA) "_bf16");
#endif
#ifdef FD_AMX_KERNELS
constexpr KernelSet kAmxKernels = make_set<AmxTwins, Singles>("amx");
#endif

}  // namespace fd::cpu::FD_ISA
