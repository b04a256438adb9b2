// The 8 x 16 by 16 x LANES product of cl_intel_subgroup_matrix_multiply_accumulate: one dpas instruction.
// It exists only at the device's smallest subgroup size. xmx_emulated.cl spells out its layouts.

#include "tile/machine_intel_blocks.cl"

TAKES(LANES, LANES == 8 || LANES == 16);
TAKES(OPERAND, sizeof(OPERAND) == 2);
// LARGE_REGISTERS may be left out.

// Half as many threads, with 256 registers each. Target.tiled_source asks by the build option as well; this
// way, the text needs no options to build as it is meant to.
#if LARGE_REGISTERS
#undef SUBGROUP_ATTRIBUTE
#define SUBGROUP_ATTRIBUTE __attribute__((intel_reqd_sub_group_size(LANES), annotate("num-thread-per-eu 4")))
#endif

#if LANES == 8
typedef int8 XmxLeft;
#else
typedef short8 XmxLeft;
#endif

#define MATRIX_MAD_f16 intel_sub_group_f16_f16_matrix_mad_k16
#define MATRIX_MAD_bf16 intel_sub_group_bf16_bf16_matrix_mad_k16
#define xmx_multiply_add PASTE(MATRIX_MAD_, OPERAND)

float8 __attribute__((overloadable)) xmx_multiply_add(XmxLeft a, int8 b, float8 sums);
