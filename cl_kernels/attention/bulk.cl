// A copying subgroup's share of a step in supply_hopper.cl: OWN_KEYS keys, or OWN_STRIPS strips of 16.
//
// paged_attention_bulk.cl and sdpa_opt_bulk.cl say how shares are found and copied:
//
//   bool   begin_bulk(t)                              once, if BULK; whether the copy engine can be used
//   Places locate_keys(t, item, first, whole)         where the share from key `first` on lies; `whole` spares checks
//   void   copy_in_bulk(t, item, first, places, ...)  starts the engine on its keys or its values
//   uint   place_of(t, item, places, strip, key)      for stage_key and stage_value, which copy pieces

#include "tile/copy_engine.cl"

#define OWN_KEYS (KEYS * LANES / WARPGROUP)
#define OWN_STRIPS (OWN_KEYS / 16)
