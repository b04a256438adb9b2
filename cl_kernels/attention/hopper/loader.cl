// What the producer asks of a loader. A subgroup's share of a step is OWN_KEYS keys, or OWN_TILES tiles of 16.
//
// This folder's paged_attention.cl and sdpa_opt.cl say how shares are found and copied:
//
//   bool   begin_bulk(t)                              once, if BULK; whether the copy engine can be used
//   Places locate_keys(t, item, first, whole)         where the share from key `first` on lies; `whole` spares checks
//   void   copy_in_bulk(t, item, first, places, ...)  starts the engine on its keys or its values
//   uint   place_of(t, item, places, tile, key)       for stage_key and stage_value, which copy pieces

#include "include/defines.cl"
#include "tile/copy_engine.cl"

TAKES_FLAG(BULK);  // whether the keys lie as the copy engine needs them
TAKES(KEYS, KEYS % 64 == 0);

#define OWN_KEYS (KEYS * LANES / WARPGROUP)
#define OWN_TILES (OWN_KEYS / 16)
