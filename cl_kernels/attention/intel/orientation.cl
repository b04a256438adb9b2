// Which way round the squares (tile/squares.cl) of keys and values are. One kind is [key][column], and the other
// is transposed, [column][key]. That is the values with XMX, and the keys without.

#include "include/defines.cl"

TAKES_FLAG(ON_XMX);

#define IS_TRANSPOSED(is_value) ((is_value) == ON_XMX)
