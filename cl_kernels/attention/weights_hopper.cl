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

// How many beats after its entry a pair gets there. Only tanh needs the stages before EXPONENT.
enum { CAPPED_FOR_CUBIC, CAPPED = 2, EXPONENT, WEIGHT, SUMMED = WEIGHT + 2 };
#define BEATS (PAIRS + SUMMED)

// For a LATE_CAP. The polynomial keeps minus infinity by itself, and tanh does not.
typedef enum { POLYNOMIAL, TANH, MASKED_TANH } Method;

typedef struct {
    Method method;
    float reference[HELD_ROWS];
    Sums values[KEY_TILES];  // what has become of each score so far
    Power powers[PAIRS];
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

INLINE float capped(const Tensors *t, float score) { return fast_tanh(score * t->settings.score_factor); }

// `value` is what the stage before made of the score.
INLINE float run_stage(const Tensors *t, Method method, int stage, float score, float value, float reference) {
    const float unit = t->settings.unit, shift = -reference * unit;
    if (!LATE_CAP) return stage == WEIGHT ? fast_exp2(value) : exponent_of(t, score, reference);
    if (method == POLYNOMIAL) {
        if (stage == WEIGHT) return fast_exp2(fma(score, value, shift));
        const float inner = fma(score, score, t->settings.cap_terms[0]);
        return fma(inner, inner, t->settings.cap_terms[1]);
    }
    if (stage == CAPPED) return capped(t, score);
    if (stage == WEIGHT) return fast_exp2(value);
    return fma(value, unit, method == MASKED_TANH ? fma(score, FLT_MIN, shift) : shift);
}

INLINE void run_cubic_stage(const Tensors *t, int stage, float score, float *value, Power *power, float reference) {
    if (stage == CAPPED_FOR_CUBIC) *value = pinned(capped(t, score));
    if (stage == CAPPED) begin_power(power, *value, t->settings.unit, -reference * t->settings.unit);
    if (stage == EXPONENT) continue_power(power);
    if (stage == WEIGHT) *value = pinned(finish_power(power));
}

INLINE void run_beat(const Tensors *t, Line *line, const Sums *scores, int beat) {
    const int first_stage = LATE_CAP && line->method != POLYNOMIAL ? CAPPED : EXPONENT;
    EACH(stage, WEIGHT + 1) {
        const int pair = beat - stage;
        if (pair >= 0 && pair < PAIRS) EACH(j, 2) {
            float *value = &OF_PAIR(line->values, pair, j);
            const float score = OF_PAIR(scores, pair, j), reference = line->reference[ROW_OF(pair)];
            if (is_cubic(line->method, j))
                run_cubic_stage(t, stage, score, value, &line->powers[pair], reference);
            else if (stage >= first_stage)
                *value = pinned(run_stage(t, line->method, stage, score, *value, reference));
        }
    }
    const int pair = beat - SUMMED;
    if (pair >= 0) EACH(j, 2) {
        float *sum = &line->sums[ROW_OF(pair)][j];
        *sum = pinned(OF_PAIR(line->values, pair, j) + (pair < HELD_ROWS ? -0.f : *sum));
    }
    if (beat >= (is_cubic(line->method, 1) ? 1 : WEIGHT - LATE_CAP) && beat < PAIRS + WEIGHT) keep_order();
}

INLINE uint packed_weights(const Line *line, int pair) {
    uint word = pack_pair(pinned(OF_PAIR(line->values, pair, 0)), pinned(OF_PAIR(line->values, pair, 1)));
    asm volatile("" : "+r"(word));
    return word;
}

INLINE float2 sums_of(const Line *line) {
    return (float2)(line->sums[0][0] + line->sums[0][1], line->sums[1][0] + line->sums[1][1]);
}
