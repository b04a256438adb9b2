// The experts that each token has chosen, and their weights in its result.
//
//   ids, routing_weights  [tokens, top_k]
//
// A pair is one choice of one token, and has the number token * top_k + choice. An id that names no expert
// stands for no choice.

#include "include/defines.cl"

typedef struct {
    long offset, stride;
} Spacing;

typedef struct {
    Spacing ids, weights;
    int tokens, top_k, experts;
} Choices;

#define CHOICE_PARAMETERS global int *ids, global float *routing_weights, Choices choices

#define AT(spacing, row, column) ((spacing).offset + (row) * (spacing).stride + (column))
#define CHOSEN_ID(token, choice) ids[AT(choices.ids, token, choice)]
#define CHOSEN_WEIGHT(token, choice) routing_weights[AT(choices.weights, token, choice)]
#define IS_EXPERT(id) ((uint)(id) < (uint)choices.experts)
