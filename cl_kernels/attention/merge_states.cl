// Merges two attention results over disjoint keys. A work-item does one element.
//
//   out_a, out_b, out  [rows, size]     lse_a, lse_b, lse  [rows], natural logarithms

#include "tile/machine_standard.cl"
#include "attention/state.cl"
#include "include/defines.cl"

TAKES_TYPE(ELEMENT);

kernel void merge_states(global const ELEMENT *out_a, global const float *lse_a, global const ELEMENT *out_b,
                         global const float *lse_b, global ELEMENT *out, global float *lse, int size) {
    size_t at = get_global_id(0), row = at / size;
    // Exponents count from the larger one, which keeps large log-sum-exps exact.
    float larger = fmax(lse_a[row], lse_b[row]), base = larger == -INFINITY ? 0 : larger;
    State a = make_state((lse_a[row] - base) * M_LOG2E_F, 1, LOAD(ELEMENT, out_a, at));
    State b = make_state((lse_b[row] - base) * M_LOG2E_F, 1, LOAD(ELEMENT, out_b, at));
    State both = merge(a.maximum == -INFINITY ? empty_state() : a, b.maximum == -INFINITY ? empty_state() : b);
    STORE(ELEMENT, out, at, both.values.s0 * normaliser(both));
    if (at % size == 0) lse[row] = base + log_sum_exp(both);
}
