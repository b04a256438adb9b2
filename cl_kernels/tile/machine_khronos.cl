// Lanes that talk through cl_khr_subgroup_shuffle. The device picks the size of its subgroups, so each of
// them holds one or more of ours.

#include "tile/machine_standard.cl"

#ifdef cl_intel_required_subgroup_size
#define SUBGROUP_ATTRIBUTE __attribute__((intel_reqd_sub_group_size(2 * LANES)))
#else
#define SUBGROUP_ATTRIBUTE
#endif

INLINE float lane_read(float x, int source) {
    return sub_group_shuffle(x, (get_sub_group_local_id() & -LANES) + source);
}
INLINE float lane_exchange(float x, int mask) { return sub_group_shuffle_xor(x, mask); }
