// The attention of one row over some of its keys, and how two of those merge.
// Expects a machine_*.cl before it.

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

INLINE float reference_of(float maximum) { return maximum == -INFINITY ? 0 : maximum; }  // inf - inf would be NaN

// The same state under another maximum: sum and values times 2^(old maximum - new maximum).
INLINE State rebase(State state, float maximum) {
    float factor = fast_exp2(state.maximum - reference_of(maximum));
    return make_state(maximum, state.sum * factor, state.values * factor);
}

// A merge in which `total` already has the larger maximum. Finding that first lets many merges overlap.
INLINE State absorb(State total, State other) {
    other = rebase(other, total.maximum);
    return make_state(total.maximum, total.sum + other.sum, total.values + other.values);
}

INLINE State merge(State a, State b) { return absorb(rebase(a, fmax(a.maximum, b.maximum)), b); }

// out = values / sum, and lse = ln(2^maximum * sum).
// A row that saw no key gives zeros, and a log-sum-exp of minus infinity.
INLINE float normaliser(State state) { return state.sum == 0 ? 0 : 1 / state.sum; }
INLINE float log_sum_exp(State state) { return (state.maximum + log2(state.sum)) * M_LN2_F; }
