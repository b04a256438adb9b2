// The length of each column of a layer's weights (layer.cl) times the norm's weight. A work-item does one.
//
//   out[column] = sqrt(sum over depth of (weights[column, depth] * norm[depth])^2)

#include "linear/layer.cl"

kernel void column_norms(LAYER_PARAMETERS) {
    local TableSpace space;
    const Layer layer = LAYER;
    const CodeTable table = layer_table(&layer, &space, WORK_GROUP);
    if (LOCAL_PAIRS) barrier(CLK_LOCAL_MEM_FENCE);
    const int column = get_global_id(0);
    float8 squares = 0;
    for (int depth = 0; depth < size.inputs; depth += 8) {
        const float8 values = weight_values(&layer, table, column, depth) * LOAD8(f32, norm, depth);
        squares += values * values;
    }
    out[column] = sqrt(sum_of(squares));
}
