// The softmax of schedule_hopper.cl, in which most steps do not look for a maximum.
//
// Weights are taken against the maximum that some earlier step found, so they may be above 1. A lane's sum
// shows if one is too large for f16. Only then is the maximum raised, and the step weighed again.
//
// A LATE_CAP is applied here and not in shape_scores. While scores stay well below the cap, a polynomial
// stands in for tanh, whose instruction competes with the exponentials.

#include "attention/softmax.cl"
#include "tile/hopper.cl"

#define LARGEST_EXPONENT 11

// x + x^3 * (A + x^2 * B) is within 3e-5 of tanh(x) while that is within +-MILD, and rises everywhere.
#define MILD 0.537f
#define TANH_A -0.330454f
#define TANH_B 0.108763f

// How long a subgroup can keep its maxima.
typedef struct {
    float largest_sum[HELD_ROWS];
    bool holds;  // not until each row has seen a key
    bool mild;   // whether the polynomial will do
} Leeway;

INLINE Leeway find_leeway(const Tensors *t, const Softmax *softmax) {
    bool blind = false, harsh = false;
    float headroom[HELD_ROWS];
    EACH(i, HELD_ROWS) {
        blind |= softmax->maximum[i] == -INFINITY;
        // Scores below -MILD come out too low, so they must weigh next to nothing.
        const float reference = reference_of(softmax->maximum[i]), depth = (reference + MILD) * t->settings.unit;
        headroom[i] = (MILD - reference) * t->settings.unit;
        harsh |= (headroom[i] < 6) | (depth < 14);
    }
    Leeway leeway = {.holds = !any_lane(blind), .mild = LATE_CAP && !any_lane(harsh)};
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
    const float linear = unit * factor, cubic = linear * factor * factor;
    const float quintic = fmax(TANH_B * cubic * factor * factor, FLT_MIN), square = product * product;
    return fma(product, fma(fma(square, quintic, TANH_A * cubic), square, linear), shift);
}

// The weights of a tile of the step from key `first` on. `sums` starts anew with tile 0.
INLINE Sums weigh_tile(const Tensors *t, const Softmax *softmax, const Sums *scores, int tile, int first, bool mild,
                       float *sums) {
    Sums weights;
    EACH_HELD(i, j) {
        const float score = scores[tile].at[i][j];
        const float reference = reference_of(softmax->maximum[i]) - shared_bias(softmax, i, first);
        weights.at[i][j] =
            fast_exp2(LATE_CAP ? capped_exponent_of(t, score, reference, mild) : exponent_of(t, score, reference));
        sums[i] = tile + j ? sums[i] + weights.at[i][j] : weights.at[i][j];
    }
    return weights;
}
