// From scores to weights on Hopper, as on an assembly line.
//
// A lane's scores go in pairs. In each beat a new pair enters, and all others move on by one stage. So no
// stage waits for another in the same beat, and the slow exponentials are evenly spread. Left to itself, the
// assembler bunches them.

#include "attention/exp2_cubic.cl"
#include "attention/softmax.cl"
#include "tile/hopper.cl"

// Pairs count as the words of Left tiles do.
#define PAIRS (4 * KEY_TILES)
#define ROW_OF(pair) ((pair) & 1)
#define OF_PAIR(tiles, pair, j) (tiles)[(pair) / 4].at[ROW_OF(pair)][((pair) & 2) + (j)]

// How many beats after its entry a pair gets there. An exponential takes two.
enum { CAP_BEGUN, CAP_ENDED, EXPONENT, WEIGHT, SUMMED = WEIGHT + 2 };
#define BEATS (PAIRS + SUMMED)

// For a LATE_CAP. The polynomial keeps minus infinity by itself, and tanh does not.
typedef enum { POLYNOMIAL, TANH, MASKED_TANH } Method;

typedef struct {
    Method method;
    float reference[HELD_ROWS];
    Sums values[KEY_TILES];  // what has become of each score so far
    float sums[HELD_ROWS][2];
} Line;

INLINE Line start_line(const Softmax *softmax, int key, Method method) {
    Line line = {method};
    EACH(i, HELD_ROWS) line.reference[i] = reference_of(softmax->maximum[i]) - shared_bias(softmax, i, key);
    return line;
}

// With a tanh and an exp2 for each score, the special-function unit falls behind the products, unless the heads
// are large. So the second score of each pair spares it the exp2.
INLINE bool is_cubic(Method method, int j) {
    return LATE_CAP && K_HEAD_SIZE + V_HEAD_SIZE <= 320 && method == TANH && j == 1;
}

// `value` is what the stage before made of the score.
INLINE float run_stage(const Tensors *t, Method method, int stage, int j, float score, float value, float reference) {
    if (stage == WEIGHT) return is_cubic(method, j) ? cubic_exp2(value) : fast_exp2(value);
    if (!LATE_CAP) return exponent_of(t, score, reference);

    const float unit = t->settings.unit, shift = -reference * unit;
    if (method == POLYNOMIAL) {
        if (stage == CAP_BEGUN) return fma(score, score, t->settings.cap_terms[0]);
        if (stage == CAP_ENDED) return fma(value, value, t->settings.cap_terms[1]);
        return fma(score, value, shift);
    }
    if (stage == CAP_BEGUN) return score * t->settings.score_factor;
    if (stage == CAP_ENDED) return fast_tanh(value);
    if (is_cubic(method, j)) return place_exponent(value, unit, shift);
    return fma(value, unit, method == MASKED_TANH ? fma(score, FLT_MIN, shift) : shift);
}

INLINE void run_beat(const Tensors *t, Line *line, const Sums *scores, int beat) {
    UNROLL for (int stage = LATE_CAP ? CAP_BEGUN : EXPONENT; stage <= WEIGHT; stage++) {
        const int pair = beat - stage;
        if (pair >= 0 && pair < PAIRS) EACH(j, 2) {
            float *value = &OF_PAIR(line->values, pair, j);
            const float score = OF_PAIR(scores, pair, j), reference = line->reference[ROW_OF(pair)];
            *value = pinned(run_stage(t, line->method, stage, j, score, *value, reference));
        }
    }
    const int pair = beat - SUMMED;
    if (pair >= 0) EACH(j, 2) {
        float *sum = &line->sums[ROW_OF(pair)][j];
        *sum = pinned(OF_PAIR(line->values, pair, j) + (pair < HELD_ROWS ? -0.f : *sum));
    }
    if (beat >= WEIGHT && beat < PAIRS + WEIGHT) keep_order();
}

INLINE uint packed_weights(const Line *line, int pair) {
    uint word = pack_pair(pinned(OF_PAIR(line->values, pair, 0)), pinned(OF_PAIR(line->values, pair, 1)));
    asm volatile("" : "+r"(word));
    return word;
}

INLINE float2 sums_of(const Line *line) {
    return (float2)(line->sums[0][0] + line->sums[0][1], line->sums[1][0] + line->sums[1][1]);
}
