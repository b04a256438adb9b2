// For tests: the 8 x 16 by 16 x LANES product of cl_intel_subgroup_matrix_multiply_accumulate, by shuffles.
//
// A lane holds one column of b and of the result. Of each row of a, it holds 16 / LANES neighbours.

#include "tile/machine_intel.cl"

#if LANES == 8
typedef int8 XmxLeft;
#else
typedef short8 XmxLeft;
#endif

static float8 xmx_multiply_add(XmxLeft a, int8 b, float8 sums) {
    const int held = 16 / LANES;
    union { XmxLeft packed; OPERAND at[8][16 / LANES]; } left = {a};
    union { int8 packed; OPERAND at[16]; } right = {b};
    union { float8 packed; float at[8]; } result = {sums};
    _Pragma("nounroll") for (int k = 0; k < 16; k++) {
        float factor = WIDEN(OPERAND, right.at[k]);
        _Pragma("nounroll") for (int row = 0; row < 8; row++)
            result.at[row] += lane_read(WIDEN(OPERAND, left.at[row][k % held]), k / held) * factor;
    }
    return result.packed;
}
