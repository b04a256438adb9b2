// The softmax of schedule_hopper.cl, in which most steps do not look for a maximum.
//
// Weights are taken against the maximum that some earlier step found, so they may be above 1. A lane's sum
// shows if one is too large for f16. Only then is the maximum raised, and the step weighed again.
//
// A LATE_CAP is applied by weights_hopper.cl and not by shape_scores. While scores stay below about half the cap,
// a polynomial stands in for tanh, at a third of its cost.

#include "attention/softmax.cl"
#include "tile/hopper.cl"

#define LARGEST_EXPONENT 15

// x + A x^3 + B x^5 rises everywhere. While tanh(x) is within +-MILD, they differ by under 4e-5 (6e-5 for bf16).
// scoring.py has A and B. It scales the queries so that the highest power needs no factor.
#define MILD 0.537f

// How long a subgroup can keep its maxima.
typedef struct {
    float largest_sum[HELD_ROWS];
    int holds;  // not until each row has seen a key
    int mild;   // whether the polynomial will do
} Leeway;

INLINE Leeway find_leeway(const Tensors *t, const Softmax *softmax) {
    Leeway leeway;
    bool blind = false, harsh = false;
    float headroom[HELD_ROWS];
    EACH(i, HELD_ROWS) {
        const float reference = reference_of(softmax->maximum[i]);
        blind |= softmax->maximum[i] == -INFINITY;
        headroom[i] = (MILD - reference) * t->settings.unit;
        // There must be room for an ordinary sum. Scores below -MILD come out too low, and must weigh next to nothing.
        harsh |= (headroom[i] < 6) | ((reference + MILD) * t->settings.unit < 14);
    }
    leeway.holds = !any_lane(blind);
    leeway.mild = LATE_CAP && !any_lane(harsh);
    EACH(i, HELD_ROWS)
        leeway.largest_sum[i] = leeway.mild ? fast_exp2(fmin(headroom[i], LARGEST_EXPONENT)) : 1 << LARGEST_EXPONENT;
    return leeway;
}

INLINE bool exceeds(const Leeway *leeway, float2 sums) {
    return (sums.s0 > leeway->largest_sum[0]) | (sums.s1 > leeway->largest_sum[1]);
}

INLINE void add_sums(Softmax *softmax, float2 sums) {
    softmax->sum[0] += sums.s0;
    softmax->sum[1] += sums.s1;
}
