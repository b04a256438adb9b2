// The softmax of schedule_hopper.cl, in which most steps do not look for a maximum.
//
// Weights are taken against the maximum that some earlier step found, so they may be above 1. A lane's sum
// shows if one is too large for f16. Only then is the maximum raised, and the step weighed again.
//
// A LATE_CAP is applied here and not in shape_scores. While scores stay below about half the cap, a polynomial
// stands in for tanh, at a third of its cost.

#include "attention/softmax.cl"
#include "tile/hopper.cl"

#define LARGEST_EXPONENT 15

// x + A x^3 + B x^5 rises everywhere, and is within 3e-5 of tanh(x) while that is within +-MILD.
// scoring.py has A and B. It scales the queries so that the highest power needs no factor.
#define MILD 0.537f

// How long a subgroup can keep its maxima.
typedef struct {
    float reference[HELD_ROWS], largest_sum[HELD_ROWS];
    int holds;  // not until each row has seen a key
    int mild;   // whether the polynomial will do
} Leeway;

INLINE Leeway find_leeway(const Tensors *t, const Softmax *softmax) {
    Leeway leeway;
    bool blind = false, harsh = false;
    float headroom[HELD_ROWS];
    EACH(i, HELD_ROWS) {
        blind |= softmax->maximum[i] == -INFINITY;
        leeway.reference[i] = reference_of(softmax->maximum[i]);
        headroom[i] = (MILD - leeway.reference[i]) * t->settings.unit;
        // There must be room for an ordinary sum. Scores below -MILD come out too low, and must weigh next to nothing.
        harsh |= (headroom[i] < 6) | ((leeway.reference[i] + MILD) * t->settings.unit < 14);
    }
    leeway.holds = !any_lane(blind);
    leeway.mild = LATE_CAP && !any_lane(harsh);
    EACH(i, HELD_ROWS)
        leeway.largest_sum[i] = leeway.mild ? fast_exp2(fmin(headroom[i], LARGEST_EXPONENT)) : 1 << LARGEST_EXPONENT;
    return leeway;
}

INLINE bool exceeds(const Leeway *leeway, const float *sums) {
    return any_lane((sums[0] > leeway->largest_sum[0]) | (sums[1] > leeway->largest_sum[1]));
}

// As exponent_of, for a product that has not been capped. A masked one stays minus infinity.
INLINE float capped_exponent_of(const Tensors *t, float product, float reference, bool mild) {
    const float unit = t->settings.unit, factor = t->settings.score_factor, shift = -reference * unit;
    if (!mild) return fma(fast_tanh(product * factor), unit, fma(product, FLT_MIN, shift));
    const float inner = fma(product, product, t->settings.cap_terms[0]);
    return fma(product, fma(inner, inner, t->settings.cap_terms[1]), shift);
}

// The weights of one tile of a step. `sums` starts anew with tile 0.
INLINE Sums weigh_tile(const Tensors *t, const float *references, const Sums *scores, int tile, bool mild,
                       float *sums) {
    Sums weights;
    EACH_HELD(i, j) {
        const float score = scores[tile].at[i][j], reference = references[i];
        weights.at[i][j] =
            fast_exp2(LATE_CAP ? capped_exponent_of(t, score, reference, mild) : exponent_of(t, score, reference));
    }
    EACH(i, HELD_ROWS) {
        const float sum = (weights.at[i][0] + weights.at[i][1]) + (weights.at[i][2] + weights.at[i][3]);
        sums[i] = tile ? sums[i] + sum : sum;
    }
    return weights;
}
