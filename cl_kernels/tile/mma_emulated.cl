// For tests: the instructions of mma_ptx.cl, by shuffles in a subgroup of 32.

#include "tile/machine_intel.cl"

// ldmatrix: lanes 8b to 8b + 7 name the rows of block b, and each lane receives a pair from each block.
static uint load_block(local const uint4 *pieces, int index, int block, bool transpose) {
    int row = get_sub_group_local_id() / 4, pair = get_sub_group_local_id() % 4;
    if (!transpose) return ((local const uint *)(pieces + intel_sub_group_shuffle(index, 8 * block + row)))[pair];
    local const ushort *low = (local const ushort *)(pieces + intel_sub_group_shuffle(index, 8 * block + 2 * pair));
    local const ushort *high =
        (local const ushort *)(pieces + intel_sub_group_shuffle(index, 8 * block + 2 * pair + 1));
    return low[row] | (uint)high[row] << 16;
}

INLINE uint4 load_blocks(local const uint4 *pieces, int index, bool transpose) {
    uint blocks[4];
    _Pragma("nounroll") for (int block = 0; block < 4; block++)
        blocks[block] = load_block(pieces, index, block, transpose);
    return vload4(0, blocks);
}

INLINE uint2 load_two_blocks(local const uint4 *pieces, int index, bool transpose) {
    return (uint2)(load_block(pieces, index, 0, transpose), load_block(pieces, index, 1, transpose));
}

INLINE uint pack_pair(float low, float high) { return NARROW(OPERAND, low) | (uint)NARROW(OPERAND, high) << 16; }

INLINE float2 widen_pair(uint pair) { return (float2)(WIDEN(OPERAND, pair & 0xffff), WIDEN(OPERAND, pair >> 16)); }

INLINE uint low_halves(uint a, uint b) { return (a & 0xffff) | b << 16; }
INLINE uint high_halves(uint a, uint b) { return a >> 16 | (b & 0xffff0000); }

INLINE uint subtract_pairs(uint a, uint b) {
    const float2 difference = widen_pair(a) - widen_pair(b);
    return pack_pair(difference.x, difference.y);
}

INLINE uint multiply_pairs(uint a, uint b) {
    const float2 product = widen_pair(a) * widen_pair(b);
    return pack_pair(product.x, product.y);
}

INLINE uint multiply_add_pairs(uint a, uint b, uint c) {
    const float2 sum = widen_pair(a) * widen_pair(b) + widen_pair(c);
    return pack_pair(sum.x, sum.y);
}

INLINE uint centre_integers(uint words, int part, uint zeros) { return subtract_pairs(UNPACK(words, part), zeros); }

// mma.sync.m16n8k16: `top` and `bottom` are this lane's pairs in the result's two blocks.
static void mma_16x8x16(float *top, float *bottom, uint4 a, uint2 b) {
    int row = get_sub_group_local_id() / 4, column = get_sub_group_local_id() % 4 * 2;
    _Pragma("nounroll") for (int pair = 0; pair < 8; pair++) {
        float2 upper = widen_pair(intel_sub_group_shuffle(pair < 4 ? a.x : a.z, 4 * row + pair % 4));
        float2 lower = widen_pair(intel_sub_group_shuffle(pair < 4 ? a.y : a.w, 4 * row + pair % 4));
        _Pragma("nounroll") for (int j = 0; j < 2; j++) {
            float2 right = widen_pair(intel_sub_group_shuffle(pair < 4 ? b.x : b.y, 4 * (column + j) + pair % 4));
            top[j] += upper.x * right.x + upper.y * right.y;
            bottom[j] += lower.x * right.x + lower.y * right.y;
        }
    }
}
