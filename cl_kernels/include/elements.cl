// Reading and writing f16, bf16 and f32 as floats, without needing cl_khr_fp16.
//
// With a define such as IN=f16, a kernel takes `global const IN *x` and calls LOAD(IN, x, index).
// The 8-wide forms count in elements too, and need the address aligned to the eight elements.

typedef ushort f16;
typedef ushort bf16;
typedef float f32;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define LOAD(type, from, index) PASTE(load_, type)((from) + (index))
#define STORE(type, to, index, value) PASTE(store_, type)((to) + (index), value)
#define LOAD8(type, from, index) PASTE(load8_, type)((from) + (index))
#define STORE8(type, to, index, values) PASTE(store8_, type)((to) + (index), values)

INLINE ushort round_to_bf16(float x) {
    uint bits = as_uint(x);
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Eight elements as they lie in memory, to and from floats.
typedef ushort8 f16x8;
typedef ushort8 bf16x8;
typedef float8 f32x8;

INLINE float8 widen8_f16(f16x8 bits) { return vload_half8(0, (private const half *)&bits); }
INLINE float8 widen8_bf16(bf16x8 bits) { return as_float8(convert_uint8(bits) << 16); }
INLINE float8 widen8_f32(f32x8 x) { return x; }

INLINE f16x8 narrow8_f16(float8 x) {
    f16x8 bits;
    vstore_half8(x, 0, (private half *)&bits);
    return bits;
}
INLINE bf16x8 narrow8_bf16(float8 x) {
    uint8 bits = as_uint8(x);
    return convert_ushort8(select((bits + 0x7fff + (bits >> 16 & 1)) >> 16, (uint8)0x7fc0, isnan(x)));
}
INLINE f32x8 narrow8_f32(float8 x) { return x; }

INLINE float load_f16(global const f16 *p) { return vload_half(0, (global const half *)p); }
INLINE float load_bf16(global const bf16 *p) { return as_float((uint)*p << 16); }
INLINE float load_f32(global const f32 *p) { return *p; }

INLINE void store_f16(global f16 *p, float x) { vstore_half(x, 0, (global half *)p); }
INLINE void store_bf16(global bf16 *p, float x) { *p = round_to_bf16(x); }
INLINE void store_f32(global f32 *p, float x) { *p = x; }

INLINE float8 load8_f16(global const f16 *p) { return widen8_f16(as_ushort8(*(global const uint4 *)p)); }
INLINE float8 load8_bf16(global const bf16 *p) { return widen8_bf16(as_ushort8(*(global const uint4 *)p)); }
INLINE float8 load8_f32(global const f32 *p) { return *(global const float8 *)p; }

INLINE void store8_f16(global f16 *p, float8 x) { *(global uint4 *)p = as_uint4(narrow8_f16(x)); }
INLINE void store8_bf16(global bf16 *p, float8 x) { *(global uint4 *)p = as_uint4(narrow8_bf16(x)); }
INLINE void store8_f32(global f32 *p, float8 x) { *(global float8 *)p = x; }
