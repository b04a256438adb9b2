// Makes x what GEMM can copy as it is: normalised if NORM or scaled if SCALED_ROWS, of type OPERAND, and padded
// to whole pieces. A work-group does one row. `out` is [rows, inputs rounded up to 8].

#include "linear/layer.cl"

TAKES(WORK_GROUP, WORK_GROUP < 16 || WORK_GROUP % 16 == 0);

#define PREPARE_KERNEL kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1)))
#define ADDERS MIN(WORK_GROUP, 16)  // work-items that add up the others' sums
#define PARTIAL_SUMS (WORK_GROUP + ADDERS)

INLINE float sum_over_work_group(local float *partial_sums, float own) {
    partial_sums[work_item()] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (work_item() < ADDERS) {
        float sum = 0;
        UNROLL for (int i = 0; i < WORK_GROUP / ADDERS; i++) sum += partial_sums[i * ADDERS + work_item()];
        partial_sums[WORK_GROUP + work_item()] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    UNROLL for (int i = 0; i < ADDERS; i++) total += partial_sums[WORK_GROUP + i];
    return total;
}

INLINE void prepare_row(const Layer *layer, local float *partial_sums, int x_row, int row) {
    const Sizes size = layer->size;
    const int pieces = CEIL_DIV(size.inputs, 8);
    float total = 0;
    if (NORM || SCALED_ROWS) {
        float8 terms = 0;
        _Pragma("unroll 2") SHARED(piece, pieces)
            terms += row_terms(read_x(layer->x, size.x, x_row, 8 * piece, size.inputs));
        total = sum_over_work_group(partial_sums, sum_of(terms));
    }
    const float multiplier = row_multiplier(size, total);
    if (SCALED_ROWS && work_item() == 0) layer->row_factors[row] = 1 / multiplier;
    _Pragma("unroll 2") SHARED(piece, pieces) {
        float8 values = read_x(layer->x, size.x, x_row, 8 * piece, size.inputs) * multiplier;
        if (NORM) values *= LOAD8(f32, layer->norm, 8 * piece);
        STORE8(OUT, layer->out + size.out.offset, ((size_t)row * pieces + piece) * 8, values);
    }
}
