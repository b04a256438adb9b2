// Reading and writing f16, bf16 and f32 as floats, without needing cl_khr_fp16.
//
// With a define such as IN=f16, a kernel takes `global const IN *x` and calls LOAD(IN, x, index).
// The 8-wide forms count in elements too, and need the address aligned to the eight elements.

typedef ushort f16;
typedef ushort bf16;
typedef float f32;

#ifdef SIMULATED  // Oclgrind does not know the hints that inlining leaves behind
#define INLINE static __attribute__((noinline))
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define UNROLL _Pragma("unroll")
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define QUOTE_(text) #text
#define QUOTE(text) QUOTE_(text)
#define PRAGMA(text) _Pragma(QUOTE_(text))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define WIDEN(type, stored) PASTE(widen_, type)(stored)
#define NARROW(type, value) PASTE(narrow_, type)(value)
#define WIDEN8(type, stored) PASTE(widen8_, type)(stored)
#define NARROW8(type, values) PASTE(narrow8_, type)(values)

#define LOAD(type, from, index) WIDEN(type, (from)[index])
#define STORE(type, to, index, value) ((to)[index] = NARROW(type, value))
#define LOAD8(type, from, index) WIDEN8(type, *(global const PASTE(type, x8) *)((from) + (index)))
#define STORE8(type, to, index, values) (*(global PASTE(type, x8) *)((to) + (index)) = NARROW8(type, values))
INLINE float widen_f16(f16 bits) { return vload_half(0, (private const half *)&bits); }
INLINE float widen_bf16(bf16 bits) { return as_float((uint)bits << 16); }
INLINE float widen_f32(f32 x) { return x; }

INLINE f16 narrow_f16(float x) {
    f16 bits;
    vstore_half(x, 0, (private half *)&bits);
    return bits;
}
INLINE bf16 narrow_bf16(float x) {
    uint bits = as_uint(x);
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE f32 narrow_f32(float x) { return x; }

// Eight elements as they lie in memory. Compilers move a uint4 at once, and a ushort8 in two halves.
typedef uint4 f16x8;
typedef uint4 bf16x8;
typedef float8 f32x8;

INLINE float8 widen8_f16(f16x8 bits) { return vload_half8(0, (private const half *)&bits); }
INLINE float8 widen8_bf16(bf16x8 bits) { return as_float8(convert_uint8(as_ushort8(bits)) << 16); }
INLINE float8 widen8_f32(f32x8 x) { return x; }

INLINE f16x8 narrow8_f16(float8 x) {
    f16x8 bits;
    vstore_half8(x, 0, (private half *)&bits);
    return bits;
}
INLINE bf16x8 narrow8_bf16(float8 x) {
    uint8 bits = as_uint8(x);
    uint8 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return as_uint4(convert_ushort8(select(rounded, (uint8)0x7fc0, isnan(x))));
}
INLINE f32x8 narrow8_f32(float8 x) { return x; }

// LOAD8 and STORE8 for a row of `size` elements that may be unaligned, and may end anywhere. Zeros follow it.
#define LOAD8_RAGGED(type, from, index, size) PASTE(load8_ragged_, type)(from, index, size)
#define STORE8_RAGGED(type, to, index, values, size) PASTE(store8_ragged_, type)(to, index, values, size)

#define DEFINE_RAGGED(type)                                                                                 \
    INLINE float8 load8_ragged_##type(global const type *from, int index, int size) {                       \
        float each[8];                                                                                      \
        UNROLL for (int i = 0; i < 8; i++) each[i] = index + i < size ? LOAD(type, from, index + i) : 0;    \
        return vload8(0, each);                                                                             \
    }                                                                                                       \
    INLINE void store8_ragged_##type(global type *to, int index, float8 values, int size) {                 \
        float each[8];                                                                                      \
        vstore8(values, 0, each);                                                                           \
        UNROLL for (int i = 0; i < 8; i++) if (index + i < size) STORE(type, to, index + i, each[i]);       \
    }
DEFINE_RAGGED(f16)
DEFINE_RAGGED(bf16)
DEFINE_RAGGED(f32)
