// One step of a warpgroup in schedule_hopper.cl: it starts two products, and weighs the scores of the first
// while the second multiplies the weights of the step before by their values.

#include "attention/supply_hopper.cl"
#include "attention/weights_hopper.cl"

#define LARGE_HEADS (K_TILES > 8 || V_TILES > 8)

// What the matrix units read and write.
typedef struct {
    Sums scores[KEY_TILES], output[V_TILES];
    Left weights[KEY_TILES];
} Tiles;

// Where a warpgroup stands.
typedef struct {
    local Workspace *space;
    int consumer;  // which of the two it is
    uint step;     // since the start of the kernel
    // Whether the last weights were an item's first, whose product overwrites the output. A bool would take
    // three more instructions in each step.
    int fresh;
    Item item;
    Operand queries;
    int key;  // the step's first
} Walk;

INLINE void advance(Walk *walk) {
    walk->key -= KEYS;
    walk->step++;
}

// The step's panel of a ring, given the first. That takes fewer instructions than describing it anew.
INLINE Operand in_stage(const Walk *walk, Operand first) {
    first.start_and_leading += walk->step % STAGES * KEYS * first.width;
    return first;
}

INLINE void start_scores(const Walk *walk, Tiles *tiles) {
    const Operand keys = in_stage(walk, rows_along_depth(walk->space->keys[0], K_WIDTH, DENSE));
    EACH(depth, K_TILES) {
        ulong left = describe(walk->queries, 0, 16 * depth), right = describe(keys, 0, 16 * depth);
        multiply_panels(tiles->scores, KEY_TILES, left, right, depth > 0);
    }
    commit_products();
}

INLINE void start_output(const Walk *walk, Tiles *tiles) {
    const Operand values = in_stage(walk, rows_across_depth(walk->space->values[0], V_WIDTH, DENSE));
    EACH(tile, KEY_TILES)
        multiply_by_panel(tiles->output, V_TILES, tiles->weights[tile], values, 16 * tile, tile > 0 || !walk->fresh);
    commit_products();
}

INLINE void await_output(Tiles *tiles) {
    await_products(0);
    pin_sums(tiles->output, V_TILES);
}

// The two warpgroups start their products in turn, so that one's softmax falls under the other's products.
INLINE void await_turn(int consumer) { asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory"); }
INLINE void pass_turn(int consumer) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory"); }

INLINE bool all_agree(const Walk *walk, bool x) { return !any_in_warpgroup(3 + walk->consumer, !x); }

// Starts both products, and waits for the scores. The four subgroups must be at the same call of this.
INLINE void score_step(const Tensors *t, const Walk *walk, const Softmax *softmax, Tiles *tiles) {
    await_full(walk->space->ring, STAGES, walk->step);
    await_turn(walk->consumer);
    pin_sums(tiles->scores, KEY_TILES);
    pin_sums(tiles->output, V_TILES);
    begin_products();
    start_scores(walk, tiles);
    start_output(walk, tiles);
    pass_turn(walk->consumer);
    await_products(1);
    pin_sums(tiles->scores, KEY_TILES);
    if (QUERY_STAGES == 1 && walk->key == first_key(&walk->item)) release(walk->space->query_ring, 1, 0);
    shape_scores(t, &walk->item, softmax, tiles->scores, walk->key);
}

// The early beats pass while the product still reads the old weights. The late ones share their replacement.
// Early weights wait in registers, of which a cap, ALiBi or large heads leave fewer. A cubic's beats are long.
INLINE int count_early_beats(Method method) {
    const int of_32 = is_cubic(method, 1) ? 10 : LARGE_HEADS ? (LATE_CAP ? 14 : 16) : (LATE_CAP || ALIBI ? 17 : 20);
    return WEIGHT + PAIRS * of_32 / 32;
}

// Replaces the old weights, and gives this lane's sum of each row's new ones. The scores stay.
INLINE float2 weigh_step(const Tensors *t, const Walk *walk, const Softmax *softmax, Method method, bool releases,
                         Tiles *tiles) {
    Line line = start_line(softmax, walk->key, method);
    const int early_beats = count_early_beats(method), late_beats = BEATS - early_beats;
    EACH(beat, early_beats) run_beat(t, &line, tiles->scores, beat);
    await_output(tiles);
    if (releases) release(walk->space->ring, STAGES, walk->step);
    EACH(beat, late_beats) {
        EACH(n, CEIL_DIV(PAIRS, late_beats)) {
            const int pair = beat * PAIRS / late_beats + n;
            if (pair < (beat + 1) * PAIRS / late_beats) ((uint *)tiles->weights)[pair] = packed_weights(&line, pair);
        }
        run_beat(t, &line, tiles->scores, early_beats + beat);
    }
    return sums_of(&line);
}
