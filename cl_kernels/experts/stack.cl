// One product of all the experts is one tall linear layer (linear/layer.cl): expert e has its outputs from
// e * expert_outputs on. A launch gets one slab of it, which may start or end inside an expert.
//
//   out  [rows, expert_outputs], whichever expert a row has

#include "linear/layer.cl"

typedef struct {
    int expert_outputs;
    int first_output;  // of the slab
} Stack;

// Leaves the layer only this expert's outputs. Returns the first of their columns.
INLINE int select_expert(Layer *layer, Stack stack, int expert) {
    const int first = expert * stack.expert_outputs - stack.first_output;
    layer->size.out.offset -= first;
    layer->size.outputs = min(layer->size.outputs, first + stack.expert_outputs);
    return max(first, 0) * BANDS;
}

INLINE bool has_column(const Layer *layer, int column) { return column < layer->size.outputs * BANDS; }

INLINE void select_rows(Layer *layer, int x_row, int out_row, int rows) {
    layer->size.x.offset += x_row * layer->size.x.stride;
    layer->size.out.offset += out_row * layer->size.out.stride;
    layer->size.first_row = x_row;
    layer->size.rows = rows;
}
