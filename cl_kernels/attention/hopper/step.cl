// One step of a consumer (mainloop.cl). It starts two products, and weighs the scores of the first while the
// second runs:
//
//   scores = queries x keys^T        output += weights of the step before x their values

#include "attention/hopper/producer.cl"
#include "attention/hopper/weights.cl"

#define LARGE_HEADS (K_TILES > 8 || V_TILES > 8)

// What the matrix units read and write.
typedef struct {
    Sums scores[KEY_TILES], output[V_TILES];
    Left weights[KEY_TILES];
} Tiles;

// Where a consumer warpgroup stands.
typedef struct {
    local Workspace *space;
    int index;  // which of the two it is
    uint step;  // since the start of the kernel
    // Whether the last weights were an item's first, whose product overwrites the output. A bool would take
    // three more instructions in each step.
    int overwrites;
    Item item;
    Operand queries;
    int key;  // the step's first
} Consumer;

INLINE void advance(Consumer *consumer) {
    consumer->key -= KEYS;
    consumer->step++;
}

// The step's panel of a ring, given the first. That takes fewer instructions than describing it anew.
INLINE Operand in_stage(const Consumer *consumer, Operand first) {
    first.start_and_leading += consumer->step % STAGES * KEYS * first.width;
    return first;
}

INLINE void start_scores(const Consumer *consumer, Tiles *tiles) {
    const Operand keys = in_stage(consumer, rows_along_depth(consumer->space->keys[0], K_WIDTH, DENSE));
    EACH(depth, K_TILES) {
        ulong left = describe(consumer->queries, 0, 16 * depth), right = describe(keys, 0, 16 * depth);
        multiply_panels(tiles->scores, KEY_TILES, left, right, depth > 0);
    }
    commit_products();
}

INLINE void start_output(const Consumer *consumer, Tiles *tiles) {
    const Operand values = in_stage(consumer, rows_across_depth(consumer->space->values[0], V_WIDTH, DENSE));
    EACH(tile, KEY_TILES) {
        const bool adds = tile > 0 || !consumer->overwrites;
        multiply_by_panel(tiles->output, V_TILES, tiles->weights[tile], values, 16 * tile, adds);
    }
    commit_products();
}

INLINE void await_output(Tiles *tiles) {
    await_products(0);
    pin_sums(tiles->output, V_TILES);
}

// Ping-pong: the consumers start their products in turn, so that one's softmax falls under the other's products.
INLINE void await_turn(int index) { asm volatile("bar.sync %0, 256;" :: "r"(1 + index) : "memory"); }
INLINE void pass_turn(int index) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - index) : "memory"); }

INLINE bool all_in_warpgroup(const Consumer *consumer, bool x) { return !any_in_warpgroup(3 + consumer->index, !x); }

// Starts both products, and waits for the scores. The four subgroups must be at the same call of this.
INLINE void score_step(const Tensors *t, const Consumer *consumer, const Softmax *softmax, Tiles *tiles) {
    await_full(consumer->space->ring, STAGES, consumer->step);
    await_turn(consumer->index);
    pin_sums(tiles->scores, KEY_TILES);
    pin_sums(tiles->output, V_TILES);
    begin_products();
    start_scores(consumer, tiles);
    start_output(consumer, tiles);
    pass_turn(consumer->index);
    await_products(1);
    pin_sums(tiles->scores, KEY_TILES);
    if (QUERY_STAGES == 1 && consumer->key == first_key(&consumer->item)) release(consumer->space->query_ring, 1, 0);
    make_scores(t, &consumer->item, &softmax->scoring, tiles->scores, consumer->key);
}

// The early iterations run while the product still reads the old weights, and the late ones also replace those.
// Early weights wait in registers, of which ALiBi and large heads leave fewer.
#define EARLY_ITERATIONS (WEIGHT_DELAY + PAIRS * (LARGE_HEADS ? 16 : ALIBI ? 17 : 20) / 32)
#define LATE_ITERATIONS (ITERATIONS - EARLY_ITERATIONS)

// Replaces the old weights, and gives this lane's sum of each row's new ones. The scores stay.
INLINE float2 weigh_step(const Tensors *t, const Consumer *consumer, Pipeline pipeline, bool releases, Tiles *tiles) {
    EACH(n, EARLY_ITERATIONS) run_iteration(t, &pipeline, tiles->scores, n);
    await_output(tiles);
    if (releases) release(consumer->space->ring, STAGES, consumer->step);
    EACH(n, LATE_ITERATIONS) {
        EACH(i, CEIL_DIV(PAIRS, LATE_ITERATIONS)) {
            const int pair = n * PAIRS / LATE_ITERATIONS + i;
            if (pair < (n + 1) * PAIRS / LATE_ITERATIONS)
                ((uint *)tiles->weights)[pair] = packed_weights(&pipeline, pair);
        }
        run_iteration(t, &pipeline, tiles->scores, EARLY_ITERATIONS + n);
    }
    return sums_of(&pipeline);
}
