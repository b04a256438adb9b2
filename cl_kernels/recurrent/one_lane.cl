// The machine for scan.cl where work-items cannot talk to each other: a team is one work-item.

#include "tile/machine_standard.cl"

TAKES(LANES, LANES == 1);

#define SUBGROUP_ATTRIBUTE

INLINE float lane_exchange(float x, int mask) { return x; }
