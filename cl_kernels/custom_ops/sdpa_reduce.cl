// The reduction after sdpa_opt.cl. A work-item merges the parts of one cell (attention/results.cl).
//
//   out  [batch, heads, queries, V_HEAD_SIZE]     query  is here only to give the op its shape

#define ALIGNED IN_WHOLE_PIECES(OUTPUT0)

#include "custom_ops/parts.cl"

kernel void pagedcl_sdpa_reduce(global const float *query, global const float *parts, global const float *per_head,
                                global float *out) {
    Tensors t = shared_tensors(per_head, parts);
    t.out = out;
    t.settings.out = (Layout)LAYOUT(OUTPUT0, 2);

    const int queries = EXTENT(OUTPUT0, 2);
    Cell cell = own_cell(queries);
    Span span = {.origin = cell.origin, .queries = queries};
    span.first_tile = cell.origin * CEIL_DIV(queries * GROUP, ROWS);
    if (cell.origin < EXTENT(OUTPUT0, 0)) reduce_cell(&t, span, cell.token, cell, EXTENT(INPUT1, 1));
}
