// Turns unpacked codes into the right operand of dpas, in which a lane has 8 pairs of f16:
//
//   scale_pairs(raised, zero, step)[p] = (raised[p] - zero) * step         for even p, and for all if not LOWERED
//                                        (raised[p] - (zero - 960)) * step  for odd p
//   scale_floats(unpacked, step)[p] = unpacked[p] * GAIN * step
//
// Written with half2, Intel's compiler moves the halves to two registers and back: eight instructions a pair in
// place of two. So a GPU gets these in vISA, the compiler's assembly language, on whole registers of 2 * LANES
// halves. All lanes must call it together, and no operand may be a constant, which would not fill a register.

#include "tile/machine_intel_blocks.cl"

#if CHECK_LANES
INLINE int8 scale_pairs(uint8 raised, uint zero, uint step, const bool lowered) {
    const half2 zeros[2] = {as_half2(zero), as_half2(zero) - (half)(lowered ? 960 : 0)};
    int8 pairs;
    for (int p = 0; p < 8; p++) pairs[p] = as_int((as_half2(raised[p]) - zeros[p % 2]) * as_half2(step));
    return pairs;
}

INLINE int8 scale_floats(uint8 unpacked, uint step) {
    int8 pairs;
    for (int p = 0; p < 8; p++) pairs[p] = as_int(as_half2(unpacked[p]) * (half)GAIN * as_half2(step));
    return pairs;
}
#else
#if LANES == 8
#define REGISTER "16"
#define TILE "128"
#else
#define REGISTER "32"
#define TILE "256"
#endif
#define HALVES(name, count, alias) ".decl " name " v_type=G type=hf num_elts=" count alias "\n"
#define ON_REGISTER(instruction, to, a, b) instruction " (M1_NM," REGISTER ") " to "<1> " a "<1;1,0> " b "\n"
#define SCALE_PAIR(p, zero)                                                            \
    ON_REGISTER("add", "PAIRS(" p ",0)", "RAISED(" p ",0)", "(-)" zero "(0,0)<1;1,0>") \
    ON_REGISTER("mul", "PAIRS(" p ",0)", "PAIRS(" p ",0)", "FACTOR(0,0)<1;1,0>")
#define SCALE_PAIRS(first, odd_zero)                                                                            \
    __asm__("{\n" HALVES("PAIRS", TILE, " alias=<%0,0>") HALVES("RAISED", TILE, " alias=<%1,0>")                \
            HALVES("ZERO", REGISTER, " alias=<%2,0>") HALVES("FACTOR", REGISTER, " alias=<%3,0>") first         \
            SCALE_PAIR("0", "ZERO") SCALE_PAIR("1", odd_zero) SCALE_PAIR("2", "ZERO") SCALE_PAIR("3", odd_zero) \
            SCALE_PAIR("4", "ZERO") SCALE_PAIR("5", odd_zero) SCALE_PAIR("6", "ZERO") SCALE_PAIR("7", odd_zero) \
            "}\n" : "=rw"(pairs) : "rw"(raised), "rw"(zero), "rw"(step))

INLINE int8 scale_pairs(uint8 raised, uint zero, uint step, const bool lowered) {
    int8 pairs;
    if (lowered)  // 0xe380 is -960
        SCALE_PAIRS(HALVES("LOWER", REGISTER, " align=GRF") ON_REGISTER("add", "LOWER(0,0)", "ZERO(0,0)", "0xe380:hf"),
                    "LOWER");
    else
        SCALE_PAIRS("", "ZERO");
    return pairs;
}

#define MULTIPLY_PAIR(p, from, by) ON_REGISTER("mul", "PAIRS(" p ",0)", from "(" p ",0)", by)
#define MULTIPLY_PAIRS(...)                                                                         \
    MULTIPLY_PAIR("0", __VA_ARGS__) MULTIPLY_PAIR("1", __VA_ARGS__) MULTIPLY_PAIR("2", __VA_ARGS__) \
    MULTIPLY_PAIR("3", __VA_ARGS__) MULTIPLY_PAIR("4", __VA_ARGS__) MULTIPLY_PAIR("5", __VA_ARGS__) \
    MULTIPLY_PAIR("6", __VA_ARGS__) MULTIPLY_PAIR("7", __VA_ARGS__)
#define SCALE_FLOATS(first, from)                                                                          \
    __asm__("{\n" HALVES("PAIRS", TILE, " alias=<%0,0>") HALVES("UNPACKED", TILE, " alias=<%1,0>")         \
            HALVES("FACTOR", REGISTER, " alias=<%2,0>") first MULTIPLY_PAIRS(from, "FACTOR(0,0)<1;1,0>")   \
            "}\n" : "=rw"(pairs) : "rw"(unpacked), "rw"(step))

INLINE int8 scale_floats(uint8 unpacked, uint step) {
    int8 pairs;
    if (GAIN != 1)  // 0x7400 is 16384
        SCALE_FLOATS(MULTIPLY_PAIRS("UNPACKED", "0x7400:hf"), "PAIRS");
    else
        SCALE_FLOATS("", "UNPACKED");
    return pairs;
}
#endif
