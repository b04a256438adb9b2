// Keys whose outlying channels are stored as digits (digits.py), and the queries that go with them.
//
//   channel = sum of weight * digit, with the weights TOP_WEIGHT, TOP_WEIGHT / BASE, ..., 1
//
// Each digit is what the codes of the higher ones left over. K_HEAD_SIZE counts the stored columns.

#include "attention/store.cl"

TAKES(CHANNELS, CHANNELS < K_HEAD_SIZE);  // of a key as it is given
TAKES(GROUP, GROUP >= 1);
TAKES(TOP_WEIGHT, IS_POWER_OF_2(TOP_WEIGHT));
TAKES(BASE, IS_POWER_OF_2(BASE) && BASE > 1);

// What a stored column holds. In a channel without digits, both weights are 1.
typedef struct {
    short channel;
    uchar weight, top_weight;
} Column;

// A code times a step of so few bits is exact in f16. A weight of 64 would multiply its rounding.
#define STEP_BITS (INTEGER_CODES && PACK == 2 ? 3 : 7)

// It spans the highest digits. The lower ones have either sign, so a third of the range is kept for each.
INLINE Scale choose_digits_scale(global const ELEMENT *vector, global const Column *columns) {
    float low = 0, high = 0;
    for (int i = 0; i < CHANNELS; i++) {
        const float highest_digit = LOAD(ELEMENT, vector, i) * (columns[i].top_weight > 1 ? 1.0f / TOP_WEIGHT : 1);
        low = fmin(low, highest_digit);
        high = fmax(high, highest_digit);
    }
    const float lowest = fmin(low, -high / 2), step = step_for(lowest, fmax(high, -low / 2));
    const uint dropped = (1 << (24 - STEP_BITS)) - 1;
    return scale_with(as_float((as_uint(step) + dropped) & ~dropped), lowest);
}

// Eight columns from `first` on.
INLINE float8 digits_of(global const ELEMENT *vector, global const Column *columns, int first, Scale scale) {
    float channels[8], weights[8], top_weights[8];
    UNROLL for (int i = 0; i < 8; i++) {
        const Column column = columns[min(first + i, K_HEAD_SIZE - 1)];
        channels[i] = first + i < K_HEAD_SIZE ? LOAD(ELEMENT, vector, column.channel) : 0;
        weights[i] = column.weight;
        top_weights[i] = column.top_weight;
    }
    float8 rest = vload8(0, channels);
    UNROLL for (int weight = TOP_WEIGHT; weight > 1; weight /= BASE) {
        const Piece codes = as_uint4(convert_ushort8(encode8(rest * (1.0f / weight), scale)));
        const int8 is_higher = (vload8(0, weights) < (float)weight) & ((float)weight <= vload8(0, top_weights));
        rest = select(rest, rest - (float)weight * decode8(codes, 0, scale), is_higher);
    }
    return rest / vload8(0, weights);
}

// In place of cache.cl's write_cache. table: [kv heads, K_HEAD_SIZE]
kernel void write_digits(global uchar *keys, global uchar *values, global const ELEMENT *key,
                         global const ELEMENT *value, long4 strides, global const int *slots, int count,
                         global const Column *table) {
    TokenPiece own = own_piece();
    int slot = own.token < count ? slots[own.token] : -1;
    if (slot < 0) return;
    if (own.is_value) {
        write_piece(keys, values, key, value, strides, own, slot);
        return;
    }
    global const ELEMENT *vector = key + strides.z + own.token * strides.x + own.head * CHANNELS;
    global const Column *columns = table + own.head * K_HEAD_SIZE;
    const Scale scale = choose_digits_scale(vector, columns);
    uint8 words = 0;
    for (int part = 0; part < PACK; part++)
        words |= encode_part(digits_of(vector, columns, FIRST_COLUMN(own, part), scale), part, scale);
    store_codes(keys, own, slot, words, scale);
}

// A work-item for each element of widened: [tokens, heads, K_HEAD_SIZE]. The rows of query are `place.x` apart and
// start at `.y`. Only tokens that have a slot are read.
kernel void widen_queries(global ELEMENT *widened, global const ELEMENT *query, long2 place, global const int *slots,
                          int count, global const Column *table) {
    const size_t id = get_global_id(0);
    const long token = id / (KV_HEADS * GROUP * K_HEAD_SIZE);
    const int head = id / K_HEAD_SIZE % (KV_HEADS * GROUP);
    if (token >= count || slots[token] < 0) return;
    const Column column = table[head / GROUP * K_HEAD_SIZE + id % K_HEAD_SIZE];
    const long at = place.y + token * place.x + head * CHANNELS + column.channel;
    STORE(ELEMENT, widened, id, LOAD(ELEMENT, query, at) * column.weight);
}
