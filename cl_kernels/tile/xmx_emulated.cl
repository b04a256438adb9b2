// For tests: the 8 x 16 by 16 x LANES product of cl_intel_subgroup_matrix_multiply_accumulate, by shuffles.
//
// A lane holds one column of b and of the result. Of each row of a, it holds 16 / LANES neighbours.
// Unless all the lanes call it together, the result is NaN.

#include "tile/machine_intel_blocks.cl"

#if LANES == 8
typedef int8 XmxLeft;
#else
typedef short8 XmxLeft;
#endif

static float8 xmx_multiply_add(XmxLeft a, int8 b, float8 sums) {
    union { int8 packed; OPERAND at[16]; } right = {b};
    _Pragma("nounroll") for (int k = 0; k < 16; k++) {
        const int held = 16 / LANES;
        uint8 words = intel_sub_group_shuffle(as_uint8(convert_int8(a)), k / held) >> 16 * (k % held);
        sums += WIDEN8(OPERAND, as_uint4(convert_ushort8(words & 0xffff))) * WIDEN(OPERAND, right.at[k]);
    }
    return all_lanes_agree(0) ? sums : NAN;
}
