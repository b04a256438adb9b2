// Powers of 2 by ordinary arithmetic: 2^floor(x) times a cubic of the rest, to within 1e-4.
//
// That takes six instructions, but none on the special-function unit.

#define LOWEST_EXPONENT -100
#define EXPONENT_SPAN 128

// 2^(rest - 1) is (rest^3 + 6.104 rest + 6.004) / 2^CUBIC_EXCESS for a rest from 1 to 2.
#define CUBIC_EXCESS 3.71227465f

// Where value * unit + shift lies in the span, from 0 to 1. Clamping to those is free, and turns NaN into 0.
INLINE float place_exponent(float value, float unit, float shift) {
    const float start = (shift - (CUBIC_EXCESS + LOWEST_EXPONENT)) / EXPONENT_SPAN;
    asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(value) : "f"(unit / EXPONENT_SPAN), "f"(start));
    return value;
}

INLINE float cubic_exp2(float place) {
    // Floats this large have no fraction. So rounding down leaves floor(x) in the low bits.
    const float rounder = 0x1.8p23f + LOWEST_EXPONENT;
    float whole;
    asm("fma.rm.f32 %0, %1, %2, %3;" : "=f"(whole) : "f"(place), "f"((float)EXPONENT_SPAN), "f"(rounder));
    const float rest = fma(place, EXPONENT_SPAN, (rounder + 1) - whole);
    const float power = fma(fma(rest, rest, 6.10395743f), rest, 6.00375337f);
    return as_float(as_uint(power) + (as_uint(whole) << 23));
}
