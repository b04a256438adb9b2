// What GEMV and GEMM share: a layer's tensors, and the way from sums to results.
//
//   out = gate(x . weights^T + bias) + residual
//
//   x        [rows, inputs]                 out, residual  [rows, outputs]
//   weights  a panel of `columns` rows (tile/pieces.cl), padded with zeros to a multiple of 16
//   scales   [inputs / GROUP_SIZE, columns], if QUANTISED
//
// If GATED, each band of 8 columns is followed by the band that its activation multiplies.

#include "tile/tile.cl"

#define BANDS (GATED ? 2 : 1)  // of columns, for one band of outputs

typedef struct {
    long offset, stride;
} Place;

typedef struct {
    Place x, out, residual;
    int rows, inputs, outputs, columns, width;
    float epsilon;
} Sizes;

typedef struct {
    global const X *x;
    global const Piece *weights;
    global const Scale *scales;
    global const float *bias, *norm;  // may be null
    global const RESIDUAL *residual;  // may be null
    global OUT *out;
    Sizes size;
} Layer;

#define LAYER_PARAMETERS                                                                                  \
    global const X *x, global const Piece *weights, global const Scale *scales, global const float *bias, \
    global const float *norm, global const RESIDUAL *residual, global OUT *out, Sizes size
#define LAYER {x, weights, scales, bias, norm, residual, out, size}

INLINE global const Piece *weight_piece(const Layer *layer, int column, int piece) {
    return layer->weights + (size_t)(column >> 3) * layer->size.width * 8 + piece * 8 + (column & 7);
}

INLINE global const Scale *weight_scale(const Layer *layer, int column, uint depth) {
    return layer->scales + (size_t)(GROUP_SIZE ? depth / MAX(GROUP_SIZE, 1) : 0) * layer->size.columns + column;
}

// Eight elements of a row of `count`, and zeros past its end. If ALIGNED, they are there whole or not at all.
#define DEFINE_ROW_READER(name, Type)                                                          \
    INLINE float8 name(global const Type *from, Place place, int row, int first, int count) {  \
        from += place.offset + row * place.stride;                                             \
        if (ALIGNED) return first < count ? LOAD8(Type, from, first) : 0;                      \
        return LOAD8_RAGGED(Type, from, first, count);                                         \
    }
DEFINE_ROW_READER(read_x, X)
DEFINE_ROW_READER(read_residual, RESIDUAL)

INLINE float sum_of(float8 x) { return (x.s0 + x.s1 + x.s2 + x.s3) + (x.s4 + x.s5 + x.s6 + x.s7); }

INLINE float8 activate_none(float8 x) { return x; }
INLINE float8 activate_relu(float8 x) { return fmax(x, 0); }
INLINE float8 activate_silu(float8 x) { return x / (1 + exp(fmin(-x, 80))); }
INLINE float8 activate_gelu(float8 x) { return 0.5f * x * (1 + erf(x * M_SQRT1_2_F)); }
INLINE float8 activate_gelu_tanh(float8 x) {
    return 0.5f * x * (1 + tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
}

// Finishes one band of outputs. `sums` points at its BANDS bands of columns, from `column` on.
INLINE void write_band(const Layer *layer, int row, int column, const float8 *sums) {
    const int first = column / BANDS, outputs = layer->size.outputs;
    if (row >= layer->size.rows || first >= outputs) return;
    float8 result = sums[0];
    if (layer->bias) result += LOAD8(f32, layer->bias, column);
    if (GATED)
        result = PASTE(activate_, GATE)(result) *
                 (sums[BANDS - 1] + (layer->bias ? LOAD8(f32, layer->bias, column + 8) : 0));
    if (layer->residual) result += read_residual(layer->residual, layer->size.residual, row, first, outputs);

    global OUT *to = layer->out + layer->size.out.offset + row * layer->size.out.stride;
    if (ALIGNED)
        STORE8(OUT, to, first, result);
    else
        STORE8_RAGGED(OUT, to, first, result, outputs);
}
