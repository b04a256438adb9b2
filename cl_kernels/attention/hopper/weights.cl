// From scores to weights on Hopper, as a software pipeline.
//
// A lane's scores go in pairs. Iteration n makes the exponents of pair n and the weights of pair n - WEIGHT_DELAY,
// and sums those of pair n - SUM_DELAY. So no instruction waits for another of its iteration, and the slow
// exponentials are evenly spread. Left to itself, the assembler bunches them.

#include "attention/softmax.cl"
#include "tile/hopper.cl"

TAKES_FLAG(ADDED_MASK);  // whether MASK is a float type

// Pairs count as the words of Left tiles do.
#define PAIRS (4 * KEY_TILES)
#define ROW_OF(pair) ((pair) & 1)
#define OF_PAIR(tiles, pair, j) (tiles)[(pair) / 4].at[ROW_OF(pair)][((pair) & 2) + (j)]

#define WEIGHT_DELAY 1
#define SUM_DELAY 3
#define ITERATIONS (PAIRS + SUM_DELAY)

// (score - reference) * unit = fma(score, unit, -reference * unit), which saves an instruction. But the rounding of
// reference * unit must not show in an f16 weight. An added mask often makes it too large for that.
#define FUSE_EXPONENT (!ADDED_MASK)

INLINE bool is_too_large_to_fuse(const Tensors *t, float reference) {
    return FUSE_EXPONENT && fabs(reference * t->settings.unit) > 0x1p14f;
}

INLINE float exponent_of(const Tensors *t, float score, float reference) {
    const float unit = t->settings.unit;
    return FUSE_EXPONENT ? fma(score, unit, -reference * unit) : (score - reference) * unit;
}

typedef struct {
    float reference[HELD_ROWS];
    Sums values[KEY_TILES];  // each score's exponent, and later its weight
    float sums[HELD_ROWS][2];
} Pipeline;

INLINE Pipeline start_pipeline(const Softmax *softmax, int key) {
    Pipeline pipeline = {0};
    EACH(i, HELD_ROWS) pipeline.reference[i] = row_reference(softmax, i, key);
    return pipeline;
}

// Leaves a reference of 0, with which the fused form is exact.
INLINE void subtract_reference(Pipeline *pipeline, Sums *scores) {
    EACH(i, HELD_ROWS) {
        EACH_SCORE(tile, j) scores[tile].at[i][j] -= pipeline->reference[i];
        pipeline->reference[i] = 0;
    }
}

INLINE void run_iteration(const Tensors *t, Pipeline *pipeline, const Sums *scores, int n) {
    Sums *values = pipeline->values;
    if (n < PAIRS) EACH(j, 2)
        OF_PAIR(values, n, j) = pinned(exponent_of(t, OF_PAIR(scores, n, j), pipeline->reference[ROW_OF(n)]));

    // weight = 2^exponent
    const int weighed = n - WEIGHT_DELAY;
    const bool weighs = weighed >= 0 && weighed < PAIRS;
    if (weighs) EACH(j, 2) OF_PAIR(values, weighed, j) = pinned(fast_exp2(OF_PAIR(values, weighed, j)));

    const int summed = n - SUM_DELAY;
    if (summed >= 0) EACH(j, 2) {
        float *sum = &pipeline->sums[ROW_OF(summed)][j];
        *sum = pinned(OF_PAIR(values, summed, j) + (summed < HELD_ROWS ? -0.f : *sum));  // x + -0 costs nothing
    }
    if (weighs) keep_order();
}

INLINE uint packed_weights(const Pipeline *pipeline, int pair) {
    uint word = pack_pair(pinned(OF_PAIR(pipeline->values, pair, 0)), pinned(OF_PAIR(pipeline->values, pair, 1)));
    asm volatile("" : "+r"(word));
    return word;
}

INLINE float2 sums_of(const Pipeline *pipeline) {
    return (float2)(pipeline->sums[0][0] + pipeline->sums[0][1], pipeline->sums[1][0] + pipeline->sums[1][1]);
}
