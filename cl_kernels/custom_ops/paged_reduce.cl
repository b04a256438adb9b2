// The reduction after paged_attention.cl. A work-item merges the parts of one cell (attention/results.cl).
//
//   out  [tokens, heads, 1, V_HEAD_SIZE]     query  is here only to give the op its shape
//
// Rows of padding are zero. After a wrong block table, or if the caches lost their past, every row is NaN.

#define ALIGNED IN_WHOLE_PIECES(OUTPUT0)

#include "custom_ops/paged_parts.cl"

kernel void pagedcl_paged_reduce(global const float *query, global const float *parts, global const float *per_head,
                                 global const Table *table, global const int *kept, global float *out) {
    Tensors t = shared_tensors(per_head, parts);
    t.out = out;
    t.settings.out = (Layout)LAYOUT(OUTPUT0, 0);

    const Cell cell = own_cell(1);
    const int token = cell.origin, rows = EXTENT(OUTPUT0, 0);
    if (token >= rows) return;
    const bool is_right = is_valid(table, rows) && (kept[0] || !table->has_past);
    if (is_right && token < table->tokens) {
        Span span = span_of(table, sequence_of(table, token));
        reduce_cell(&t, span, token - span.origin, cell, EXTENT(INPUT1, 1));
        return;
    }
    global float *vector = out + vector_start(t.settings.out, token, cell.head, 0);
    for (int i = cell.column; i < min(cell.column + 8, V_HEAD_SIZE); i++) vector[i] = is_right ? 0 : NAN;
}
