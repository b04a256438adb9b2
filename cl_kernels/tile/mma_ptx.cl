// The instructions behind mma.cl. mma_emulated.cl says what each of them does.

#include "tile/machine_nvidia.cl"

#define PTX_OPERAND QUOTE(OPERAND)

INLINE uint4 load_blocks(local const uint4 *pieces, int index, bool transpose) {
    uint a, b, c, d, address = local_address(pieces + index);
    if (transpose)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));
    return (uint4)(a, b, c, d);
}

INLINE uint2 load_two_blocks(local const uint4 *pieces, int index, bool transpose) {
    uint a, b, address = local_address(pieces + index);
    if (transpose)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(a), "=r"(b)
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "r"(address));
    return (uint2)(a, b);
}

INLINE uint pack_pair(float low, float high) {
    uint pair;
    asm("cvt.rn." PTX_OPERAND "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Spelled like this, a half that is used twice costs no instruction.
#define JOIN_HALVES(a, b, chosen)                                                                           \
    asm("{ .reg .b16 al, ah, bl, bh; mov.b32 {al, ah}, %0; mov.b32 {bl, bh}, %1; mov.b32 %0, " chosen "; }" \
        : "+r"(a) : "r"(b))

INLINE uint low_halves(uint a, uint b) {
    JOIN_HALVES(a, b, "{al, bl}");
    return a;
}

INLINE uint high_halves(uint a, uint b) {
    JOIN_HALVES(a, b, "{ah, bh}");
    return a;
}

INLINE uint subtract_pairs(uint a, uint b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE uint multiply_pairs(uint a, uint b) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE uint multiply_add_pairs(uint a, uint b, uint c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// UNPACK(words, part) - zeros. The compiler would spend two instructions on a code's mask and bias. A high nibble is
// not shifted down either: it becomes 1024 + 16 * code, and a sixteenth of that is 960 less than it should be.
INLINE uint centre_integers(uint words, int part, uint zeros) {
    const bool is_high = PACK == 4 && part % 2;
    const uint bias = UNPACK(0u, 0), mask = (UNPACK(~0u, 0) ^ bias) << 4 * is_high;
    words >>= 16 / PACK * (part - is_high);
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(words) : "r"(mask), "r"(bias));
    if (!is_high) return subtract_pairs(words, zeros);
    const uint sixteenths = 0x2c002c00u, shortfalls = 0x63806380u;
    return multiply_add_pairs(words, sixteenths, subtract_pairs(shortfalls, zeros));
}

INLINE void mma_16x8x16(float *top, float *bottom, uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_OPERAND "." PTX_OPERAND ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
