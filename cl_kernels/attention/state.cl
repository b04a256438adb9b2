// The attention of one row over some of its keys, and how two of those merge.

#include "include/elements.cl"

// Weights are 2^(exponent - maximum). `values` is eight columns of the weighted sum, not yet divided.
typedef struct {
    float maximum, sum;
    float8 values;
} State;

INLINE State make_state(float maximum, float sum, float8 values) {
    State state = {maximum, sum, values};
    return state;
}

INLINE State empty_state(void) { return make_state(-INFINITY, 0, 0); }

INLINE State merge(State a, State b) {
    float maximum = fmax(a.maximum, b.maximum);
    float reference = maximum == -INFINITY ? 0 : maximum;  // inf - inf would be NaN
    float weight_a = exp2(a.maximum - reference), weight_b = exp2(b.maximum - reference);
    return make_state(maximum, a.sum * weight_a + b.sum * weight_b, a.values * weight_a + b.values * weight_b);
}

// A row that saw no key gives zeros, and a log-sum-exp of minus infinity.
INLINE float normaliser(State state) { return state.sum == 0 ? 0 : 1 / state.sum; }
INLINE float log_sum_exp(State state) { return (state.maximum + log2(state.sum)) * M_LN2_F; }
