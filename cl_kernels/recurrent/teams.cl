// How a work-group holds its part of a head's state S [K_SIZE, V_SIZE].
//
// A team of TEAM_LANES lanes holds COLUMNS whole columns. Its lanes take turns at quads, which are four rows.
// The teams of a subgroup are interleaved: neighbouring lanes then read the same address, which local memory
// serves in one turn.

#include "tile/tile.cl"

TAKES(TEAM_LANES, IS_POWER_OF_2(TEAM_LANES) && TEAM_LANES <= LANES);
TAKES(COLUMNS, COLUMNS == 2 || COLUMNS == 4 || COLUMNS == 8 || COLUMNS == 16);
TAKES(HELD_QUADS, 4 * HELD_QUADS * TEAM_LANES >= K_SIZE);

#define QUADS (HELD_QUADS * TEAM_LANES)
#define TEAMS (WORK_GROUP / TEAM_LANES)
#define SUBGROUP_TEAMS (LANES / TEAM_LANES)
#define GROUP_COLUMNS (TEAMS * COLUMNS)

typedef PASTE(float, COLUMNS) Columns;  // of one row
typedef union {
    Columns all;
    float at[COLUMNS];
} EachColumn;

INLINE int team(void) { return subgroup() * SUBGROUP_TEAMS + lane() % SUBGROUP_TEAMS; }
INLINE int team_lane(void) { return lane() / SUBGROUP_TEAMS; }
INLINE int held_quad(int i) { return i * TEAM_LANES + team_lane(); }

// Replaces each of the values by its sum over the team. The whole subgroup calls it together.
// The exchanges of one round are independent, so they wait only once.
#define TEAM_SUMS(values, count)                                    \
    UNROLL for (int mask = SUBGROUP_TEAMS; mask < LANES; mask *= 2) \
        UNROLL for (int each = 0; each < (count); each++) (values)[each] += lane_exchange((values)[each], mask)

// The same sums, dealt out in order: lane l gets its share, from sum l * count / TEAM_LANES on, at the start of
// `values`. In each round a lane gives half of its values away, so that takes about one exchange for each sum.
#define DEAL_SUMS(values, count)                                                          \
    UNROLL for (int apart = TEAM_LANES / 2; apart > 0; apart /= 2) {                      \
        const int kept = (count) * apart / TEAM_LANES, mask = apart * SUBGROUP_TEAMS;     \
        const bool is_upper = lane() & mask;                                              \
        if (!kept) (values)[0] += lane_exchange((values)[0], mask);                       \
        UNROLL for (int each = 0; each < (count) / 2; each++) if (each < kept) {          \
            const float lower = (values)[each], upper = (values)[each + kept];            \
            const float received = lane_exchange(is_upper ? lower : upper, mask);         \
            (values)[each] = (is_upper ? upper : lower) + received;                       \
        }                                                                                 \
    }
