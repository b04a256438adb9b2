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

INLINE State rebase(State state, float maximum) {
    float factor = exp2(state.maximum - (maximum == -INFINITY ? 0 : maximum));  // inf - inf would be NaN
    return make_state(maximum, state.sum * factor, state.values * factor);
}

INLINE State merge_all(State total, const State *others, int count) {
    float maximum = total.maximum;
    UNROLL for (int i = 0; i < count; i++) maximum = fmax(maximum, others[i].maximum);
    total = rebase(total, maximum);
    UNROLL for (int i = 0; i < count; i++) {
        State other = rebase(others[i], maximum);
        total = make_state(maximum, total.sum + other.sum, total.values + other.values);
    }
    return total;
}

INLINE State merge(State a, State b) { return merge_all(a, &b, 1); }

// A row that saw no key gives zeros, and a log-sum-exp of minus infinity.
INLINE float normaliser(State state) { return state.sum == 0 ? 0 : 1 / state.sum; }
INLINE float log_sum_exp(State state) { return (state.maximum + log2(state.sum)) * M_LN2_F; }
