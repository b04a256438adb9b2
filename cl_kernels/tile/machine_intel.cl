// Lanes that talk through cl_intel_subgroups.

#include "tile/machine_standard.cl"

TAKES(LANES, LANES == 8 || LANES == 16 || LANES == 32);

#define SUBGROUP_ATTRIBUTE __attribute__((intel_reqd_sub_group_size(LANES)))

INLINE float lane_read(float x, int source) { return intel_sub_group_shuffle(x, source); }
INLINE float lane_exchange(float x, int mask) { return intel_sub_group_shuffle_xor(x, mask); }
