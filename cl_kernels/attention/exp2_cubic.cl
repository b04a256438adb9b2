// Powers of 2 by ordinary arithmetic: 2^floor(x) times a cubic of the rest, to within 1e-4.
//
// That takes seven instructions, but none on the special-function unit. Each needs the one before, so they come
// in three parts, between which the caller has other work.

#include "tile/hopper.cl"

#define LOWEST_EXPONENT -100
#define EXPONENT_SPAN 128

// Floats this large have no fraction. So rounding down leaves floor(x) in the low bits.
#define ROUNDER (0x1.8p23f + LOWEST_EXPONENT)

// 2^(rest - 1) is (rest^3 + 6.104 rest + 6.004) / 2^CUBIC_EXCESS for a rest from 1 to 2.
#define CUBIC_EXCESS 3.71227465f

typedef struct {
    float place;  // of x in the span, from 0 to 1. Clamping to those is free, and turns NaN into 0
    float whole, rest, square;
} Power;

// x is value * unit + shift.
INLINE void begin_power(Power *power, float value, float unit, float shift) {
    const float start = (shift - (CUBIC_EXCESS + LOWEST_EXPONENT)) / EXPONENT_SPAN;
    asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(power->place) : "f"(value), "f"(unit / EXPONENT_SPAN), "f"(start));
    asm volatile("fma.rm.f32 %0, %1, %2, %3;"
                 : "=f"(power->whole) : "f"(power->place), "f"((float)EXPONENT_SPAN), "f"(ROUNDER));
}

INLINE void continue_power(Power *power) {
    power->rest = fma(power->place, EXPONENT_SPAN, (ROUNDER + 1) - power->whole);
    power->square = pinned(fma(power->rest, power->rest, 6.10395743f));
}

INLINE float finish_power(const Power *power) {
    const float cubic = fma(pinned(power->square), power->rest, 6.00375337f);
    return as_float(as_uint(cubic) + (as_uint(power->whole) << 23));
}
