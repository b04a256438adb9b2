// One step of a consumer (mainloop.cl). It starts two products, and weighs the scores of the first while the
// second runs:
//
//   scores = queries x keys^T        output += weights of the step before x their values

#include "attention/hopper/epilogue.cl"
#include "attention/hopper/producer.cl"
#include "attention/hopper/weights.cl"

TAKES(V_IN_K, V_IN_K == (VALUE_GROUPS == 2));

#define LARGE_HEADS (K_TILES > 8 || V_TILES > 8)

// What the matrix units read and write.
typedef struct {
    Sums scores[KEY_TILES], output[OWN_V_TILES];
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

// A latent key takes 36 products. Their descriptions would spill if the compiler made them before the loop.
INLINE Operand afresh(Operand operand) {
    if (V_IN_K) operand.start_and_leading = uniform(operand.start_and_leading);
    return operand;
}

INLINE void start_scores(const Consumer *consumer, Tiles *tiles) {
    const Operand keys = afresh(in_stage(consumer, rows_along_depth(consumer->space->keys[0], K_WIDTH, DENSE)));
    const Operand queries = afresh(consumer->queries);
    EACH(depth, K_TILES) {
        ulong left = describe(queries, 0, 16 * depth), right = describe(keys, 0, 16 * depth);
        multiply_panels(tiles->scores, KEY_TILES, left, right, depth > 0);
    }
    commit_products();
}

// The consumer's columns of the last step's keys.
INLINE Operand latent_values(const Consumer *consumer) {
    Operand values = rows_across_depth(consumer->space->keys[0], K_WIDTH, DENSE);
    values.start_and_leading += (consumer->step + STAGES - 1) % STAGES * KEYS * K_WIDTH;
    values.start_and_leading += consumer->index * piece_index(K_WIDTH, 0, 2 * OWN_V_TILES);
    return afresh(values);
}

INLINE void start_output(const Consumer *consumer, Tiles *tiles) {
    const Operand values = V_IN_K ? latent_values(consumer)
                                  : in_stage(consumer, rows_across_depth(consumer->space->values[0], V_WIDTH, DENSE));
    EACH(tile, KEY_TILES) {
        const bool adds = tile > 0 || !consumer->overwrites;
        multiply_by_panel(tiles->output, OWN_V_TILES, tiles->weights[tile], values, 16 * tile, adds);
    }
    commit_products();
}

INLINE void await_output(Tiles *tiles) {
    await_products(0);
    pin_sums(tiles->output, OWN_V_TILES);
}

// Ping-pong: the consumers start their products in turn, so that one's softmax falls under the other's products.
INLINE void await_turn(int index) { asm volatile("bar.sync %0, 256;" :: "r"(1 + index) : "memory"); }
INLINE void pass_turn(int index) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - index) : "memory"); }

INLINE bool all_in_warpgroup(const Consumer *consumer, bool x) { return !any_in_warpgroup(3 + consumer->index, !x); }

// There is room for only two stages of latent keys. So the step before is finished first, and its stage is filled
// again during this one.
INLINE void finish_latent_step(const Consumer *consumer, Tiles *tiles) {
    pin_sums(tiles->output, OWN_V_TILES);
    begin_products();
    start_output(consumer, tiles);
    await_output(tiles);
    if (consumer->step > 0) release(consumer->space->ring, STAGES, consumer->step - 1);
}

// Starts both products, and waits for the scores. The four subgroups must be at the same call of this.
INLINE void score_step(const Tensors *t, const Consumer *consumer, const Softmax *softmax, Tiles *tiles) {
    if (V_IN_K) finish_latent_step(consumer, tiles);
    await_full(consumer->space->ring, STAGES, consumer->step);
    await_turn(consumer->index);
    pin_sums(tiles->scores, KEY_TILES);
    pin_sums(tiles->output, OWN_V_TILES);
    begin_products();
    start_scores(consumer, tiles);
    if (!V_IN_K) start_output(consumer, tiles);
    pass_turn(consumer->index);
    if (V_IN_K)
        await_products(0);
    else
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
    if (releases && !V_IN_K) release(consumer->space->ring, STAGES, consumer->step);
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
