// What supply_hopper.cl and the *_bulk.cl files share: a copying subgroup's quarter of a step.

#include "tile/copy_engine.cl"

#define OWN_KEYS (KEYS * LANES / WARPGROUP)
#define OWN_STRIPS (OWN_KEYS / 16)
