// Codes as a model stores them: bytes, or two a byte with the low nibble first.

#include "tile/pieces.cl"

INLINE uint code_at(global const uchar *source, size_t at) {
    return PACK == 2 ? source[at] : source[at / 2] >> (at % 2 * 4) & 15;
}
