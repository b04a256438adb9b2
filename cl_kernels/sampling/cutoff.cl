// Turns a row's top-k, top-p and min-p into one Cutoff, with no sort.
//
// Top-k and top-p ask the same: the least depth down to which the tokens weigh enough. For top-k a token weighs 1,
// and for top-p its probability in fixed point. That depth is found a digit at a time, with histograms. Only the
// first digit takes the whole row, and many work-groups share that work:
//
//   summarize_parts  the peak and the softmax's denominator of each part
//   weigh_depths     the histogram of the first digit, for top-k if it is on, or else for top-p
//   list_depths      the depths that are still in question: those in the bin where the weight is reached, and
//                    those above it too if top-p follows top-k
//   find_cutoff      one work-group settles both filters on that list, or on the row if the list overflowed
//
// Sums are of integers or in a fixed order, so results repeat exactly. A row whose filter is off passes over no
// tokens, rather than around the barriers. Defines: DIGIT_BITS (a third of DEPTH_BITS).

#include "sampling/common.cl"

#define BINS (1 << DIGIT_BITS)
#define FIRST_SHIFT (DEPTH_BITS - DIGIT_BITS)
#define RUN 32  // bins that one work-item adds up
#define WHOLE_MASS 0x1p31f

typedef struct { float peak, mass; } Summary;  // mass = sum of exp((logit - peak) / temperature)
typedef struct { uint first, last; } Depths;

typedef struct {
    Summary row;
    Depths open;  // that are still in question
    uint wanted;  // the weight to reach among them
    int listed;   // how many tokens lie there
    uint bins[BINS];
} Search;

INLINE float mass_of(uint depth) { return exp(depth * (-1 / DEPTH_PER_NAT)); }

// Its mass times `mass_scale`, or 1 if that is 0.
INLINE uint weight_of(uint depth, float mass_scale) {
    if (mass_scale == 0) return 1;
    return convert_uint_sat(mass_of(depth) * mass_scale + 0.5f);
}

INLINE uint wanted_mass(SamplingParams params) { return max(convert_uint_sat(params.top_p * WHOLE_MASS), 1u); }
INLINE bool is_searched(SamplingParams params) { return params.top_k > 0 || params.top_p < 1; }
INLINE bool has_both(SamplingParams params) { return params.top_k > 0 && params.top_p < 1; }

INLINE float first_mass_scale(SamplingParams params, Summary row) {
    return params.top_k > 0 ? 0 : WHOLE_MASS / row.mass;
}

// The deepest tokens can never be drawn, so they are not counted.
INLINE bool lies_in(Depths depths, uint depth) {
    return depths.first <= depth && depth <= depths.last && depth < DEEPEST;
}

INLINE Summary merged(Summary a, Summary b, float temperature) {
    const Summary high = a.peak < b.peak ? b : a, low = a.peak < b.peak ? a : b;
    return (Summary){high.peak, high.mass + low.mass * mass_of(depth_of(low.peak, high.peak, temperature))};
}

INLINE Summary group_summary(Summary mine, float temperature, local Summary *shared) {
    const int me = get_local_id(0);
    shared[me] = mine;
    for (int half_size = GROUP / 2; half_size > 0; half_size /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < half_size) shared[me] = merged(shared[me], shared[me + half_size], temperature);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared[0];
}

// The first of `count` weights at which their sum reaches `wanted`, or the last. Takes those before it off `wanted`.
INLINE int first_reaching(uint *wanted, local const uint *weights, int count) {
    uint sum = 0, before = 0;
    int index = 0;
    UNROLL for (int i = 0; i < count - 1; i++) {  // no early exit, so that the loads overlap
        sum += weights[i];
        if (sum < *wanted) before = sum, index = i + 1;
    }
    *wanted -= before;
    return index;
}

// The same among the bins, which have room for BINS / RUN sums after them.
INLINE int bin_reaching(uint *wanted, local uint *bins) {
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH(run, BINS / RUN) {
        uint sum = 0;
        for (int i = 0; i < RUN; i++) sum += bins[run * RUN + (run + i) % RUN];  // each from another bank
        bins[BINS + run] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int first = RUN * first_reaching(wanted, bins + BINS, BINS / RUN);
    return first + first_reaching(wanted, bins + first, RUN);
}

kernel ONE_GROUP void summarize_parts(LOGITS, global const SamplingParams *row_params, global Summary *parts,
                                      global Search *searches) {
    local Summary shared[GROUP];
    const SamplingParams params = row_params[get_global_id(1)];
    float own[TOKENS_EACH];
    load_part(ROW_OF_LOGITS, is_cut(params) ? vocabulary : 0, own);
    Summary summary = {-INFINITY, 0};
    UNROLL for (int i = 0; i < TOKENS_EACH; i++) summary.peak = fmax(summary.peak, own[i]);
    if (params.top_k == 0) {  // or the mass that counts is that of the top k
        UNROLL for (int i = 0; i < TOKENS_EACH; i++)
            summary.mass += mass_of(depth_of(own[i], summary.peak, params.temperature));
    }
    summary = group_summary(summary, params.temperature, shared);
    if (get_local_id(0) == 0) parts[get_global_id(1) * get_num_groups(0) + get_group_id(0)] = summary;

    global Search *search = searches + get_global_id(1);
    for (int bin = get_global_id(0); bin < BINS; bin += get_global_size(0)) search->bins[bin] = 0;
    if (get_global_id(0) == 0) search->listed = 0;
}

kernel ONE_GROUP void weigh_depths(LOGITS, global const SamplingParams *row_params, global const Summary *parts,
                                   global Search *searches) {
    local Summary shared[GROUP];
    local uint bins[BINS];
    const SamplingParams params = row_params[get_global_id(1)];
    global Search *search = searches + get_global_id(1);
    float own[TOKENS_EACH];
    load_part(ROW_OF_LOGITS, is_searched(params) ? vocabulary : 0, own);
    FOR_EACH(bin, BINS) bins[bin] = 0;

    Summary row = {-INFINITY, 0};
    FOR_EACH(part, get_num_groups(0))
        row = merged(row, parts[get_global_id(1) * get_num_groups(0) + part], params.temperature);
    row = group_summary(row, params.temperature, shared);
    if (get_global_id(0) == 0) search->row = row;

    UNROLL for (int i = 0; i < TOKENS_EACH; i++) {
        const uint depth = depth_of(own[i], row.peak, params.temperature);
        const uint weight = depth < DEEPEST ? weight_of(depth, first_mass_scale(params, row)) : 0;
        if (weight) atomic_add(bins + (depth >> FIRST_SHIFT), weight);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH(bin, BINS) if (bins[bin]) atomic_add(search->bins + bin, bins[bin]);
}

// `lists` is [rows, room], in no order.
kernel ONE_GROUP void list_depths(LOGITS, global const SamplingParams *row_params, global Search *searches,
                                  global uint *lists, int room) {
    local uint bins[BINS + BINS / RUN];
    local int group_count, group_place;
    const SamplingParams params = row_params[get_global_id(1)];
    global Search *search = searches + get_global_id(1);
    float own[TOKENS_EACH];
    load_part(ROW_OF_LOGITS, is_searched(params) ? vocabulary : 0, own);
    FOR_EACH(bin, BINS) bins[bin] = search->bins[bin];
    if (get_local_id(0) == 0) group_count = 0;

    uint wanted = params.top_k > 0 ? params.top_k : wanted_mass(params);
    const uint edge = bin_reaching(&wanted, bins);
    const Depths open = {has_both(params) ? 0 : edge << FIRST_SHIFT, ((edge + 1) << FIRST_SHIFT) - 1};
    if (get_global_id(0) == 0) search->open = open, search->wanted = has_both(params) ? params.top_k : wanted;

    uint depths[TOKENS_EACH];
    int count = 0;
    UNROLL for (int i = 0; i < TOKENS_EACH; i++) {
        depths[i] = depth_of(own[i], search->row.peak, params.temperature);
        count += lies_in(open, depths[i]);
    }
    int place = count ? atomic_add(&group_count, count) : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) group_place = atomic_add(&search->listed, group_count);
    barrier(CLK_LOCAL_MEM_FENCE);
    place += group_place;
    UNROLL for (int i = 0; i < TOKENS_EACH; i++)
        if (lies_in(open, depths[i]) && place < room) lists[get_global_id(1) * room + place++] = depths[i];
}

// Depths that include all those in question: a list of them, or else the row's.
typedef struct {
    global const uint *list;
    global const float *row;
    bool is_listed;
    int count;
    float peak, temperature;
} Pool;

INLINE uint depth_in(const Pool *pool, int index) {
    return pool->is_listed ? pool->list[index] : depth_of(pool->row[index], pool->peak, pool->temperature);
}

// The least of the `open` depths down to which they weigh `wanted`, or the last.
INLINE uint depth_reaching(uint wanted, float mass_scale, const Pool *pool, Depths open, local uint *bins) {
    uint digits = 0;
    for (int shift = FIRST_SHIFT; shift >= 0; shift -= DIGIT_BITS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        FOR_EACH(bin, BINS) bins[bin] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        _Pragma("unroll 4") FOR_EACH(index, pool->count) {
            const uint depth = depth_in(pool, index);
            if (lies_in(open, depth) && depth >> shift >> DIGIT_BITS == digits)
                atomic_add(bins + (depth >> shift) % BINS, weight_of(depth, mass_scale));
        }
        digits = digits * BINS + bin_reaching(&wanted, bins);
    }
    return min(digits, open.last);
}

// In fixed point, since a list's order differs from run to run.
INLINE float mass_in(const Pool *pool, Depths depths, local ulong *shared) {
    const int me = get_local_id(0);
    ulong sum = 0;
    FOR_EACH(index, pool->count) {
        const uint depth = depth_in(pool, index);
        if (lies_in(depths, depth)) sum += (ulong)(mass_of(depth) * 0x1p40f);
    }
    shared[me] = sum;
    for (int half_size = GROUP / 2; half_size > 0; half_size /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < half_size) shared[me] += shared[me + half_size];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared[0] * 0x1p-40f;
}

kernel ONE_GROUP void find_cutoff(LOGITS, global const SamplingParams *row_params, global const Search *searches,
                                  global const uint *lists, int room, global Cutoff *cutoffs) {
    local ulong sums[GROUP];
    local uint bins[BINS + BINS / RUN];
    const SamplingParams params = row_params[get_global_id(1)];
    global const Search *search = searches + get_global_id(1);
    const Summary row = search->row;
    const bool is_listed = search->listed <= room;
    Pool pool = {lists + get_global_id(1) * room, ROW_OF_LOGITS, is_listed, is_listed ? search->listed : vocabulary,
                 row.peak, params.temperature};

    Depths kept = {0, depth_reaching(search->wanted, first_mass_scale(params, row), &pool, search->open, bins)};
    if (!has_both(params)) pool.count = 0;
    kept.last = depth_reaching(wanted_mass(params), WHOLE_MASS / mass_in(&pool, kept, sums), &pool, kept, bins);
    kept.last = min(kept.last, depth_of(log(params.min_p), 0, 1));
    if (get_local_id(0) == 0) cutoffs[get_global_id(1)] = (Cutoff){row.peak, kept.last};
}
