// Makes x what GEMM can copy as it is: normalised if NORM, of type OPERAND, and padded to whole pieces.
// A work-group does one row. `out` is [rows, inputs rounded up to 8].

#include "linear/layer.cl"

kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) void prepare_rows(LAYER_PARAMETERS) {
    local float shares[WORK_GROUP];
    const int row = get_group_id(0), pieces = CEIL_DIV(size.inputs, 8);
    float factor = 1;
    if (NORM) {
        float8 squares = 0;
        SHARED(piece, pieces) {
            float8 values = read_x(x, size.x, row, 8 * piece, size.inputs);
            squares += values * values;
        }
        shares[work_item()] = sum_of(squares);
        barrier(CLK_LOCAL_MEM_FENCE);
        float total = 0;
        for (int i = 0; i < WORK_GROUP; i++) total += shares[i];
        factor = rsqrt(total / size.inputs + size.epsilon);
    }
    SHARED(piece, pieces) {
        float8 values = read_x(x, size.x, row, 8 * piece, size.inputs);
        if (NORM) values *= factor * LOAD8(f32, norm, 8 * piece);
        STORE8(OUT, out, ((size_t)row * pieces + piece) * 8, values);
    }
}
