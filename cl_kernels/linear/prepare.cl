// Makes x what GEMM can copy as it is: normalised if NORM or scaled if SCALED_ROWS, of type OPERAND, and padded
// to whole pieces. A work-group does one row. `out` is [rows, inputs rounded up to 8].

#include "linear/layer.cl"

kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) void prepare_rows(LAYER_PARAMETERS) {
    local float partial_sums[WORK_GROUP];
    const int row = get_group_id(0), pieces = CEIL_DIV(size.inputs, 8);
    float total = 0;
    if (NORM || SCALED_ROWS) {
        float8 terms = 0;
        SHARED(piece, pieces) terms += row_terms(read_x(x, size.x, row, 8 * piece, size.inputs));
        partial_sums[work_item()] = sum_of(terms);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < WORK_GROUP; i++) total += partial_sums[i];
    }
    const float multiplier = row_multiplier(size, total);
    if (SCALED_ROWS && work_item() == 0) row_factors[row] = 1 / multiplier;
    SHARED(piece, pieces) {
        float8 values = read_x(x, size.x, row, 8 * piece, size.inputs) * multiplier;
        if (NORM) values *= LOAD8(f32, norm, 8 * piece);
        STORE8(OUT, out + size.out.offset, ((size_t)row * pieces + piece) * 8, values);
    }
}
