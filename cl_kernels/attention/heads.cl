// New tokens' heads on their way from their projections to attention: RMSNorm, RoPE and the cache write.
//
// Each KV head of a token has GROUP queries, a key and a value. The queries go to a buffer, and the other two straight
// into the cache. A head's HEAD_SHARERS work-items each find its norm and its Scale, so none waits for another.

#include "attention/store.cl"

TAKES_TYPE(SOURCE);  // of the projections' results, which consist of whole pieces
TAKES(GROUP, GROUP >= 1);
TAKES(HEAD_SHARERS, HEAD_SHARERS >= 1);
TAKES_FLAG(NORMED);       // whether any head has a norm
TAKES_FLAG(INTERLEAVED);  // whether RoPE pairs neighbours, and not the two halves
TAKES(ROTARY, ROTARY % (INTERLEAVED ? 8 : 16) == 0 && ROTARY <= K_HEAD_SIZE);  // columns that it turns

#define HEAD_TASKS ((GROUP + 2) * HEAD_SHARERS)  // for a KV head

// Where a projection's [token, head] starts, in elements, and what is done to it.
typedef struct {
    long offset, token, head;
    float epsilon;
    int is_rotated;
} Projection;

typedef struct {
    Projection query, key, value;
    long cos_offset, cos_token, sin_offset, sin_token;
} HeadPlaces;

typedef struct {
    global const SOURCE *query, *key, *value;                // the last two are null if the layer only reads its cache
    global const float *query_norm, *key_norm, *value_norm;  // weights, or null
    global const float *cos, *sin;                           // [tokens, ROTARY]
    global ELEMENT *queries;
    global uchar *keys, *values;
    HeadPlaces places;
} NewHeads;

#define HEAD_PARAMETERS                                                                                  \
    global const SOURCE *new_query, global const SOURCE *new_key, global const SOURCE *new_value,        \
    global const float *query_norm, global const float *key_norm, global const float *value_norm,        \
    global const float *cosines, global const float *sines, global ELEMENT *queries,                     \
    global uchar *key_cache, global uchar *value_cache, HeadPlaces places
#define NEW_HEADS                                                                                        \
    {new_query, new_key, new_value, query_norm, key_norm, value_norm, cosines, sines, queries,           \
     key_cache, value_cache, places}

typedef struct {
    global const SOURCE *start;
    global const float *norm, *cos, *sin;
    float norm_factor;
    int size, rotary;
} Head;

INLINE Head open_head(const NewHeads *heads, global const SOURCE *source, global const float *norm, Projection place,
                      long token, int number, int size) {
    const HeadPlaces *places = &heads->places;
    Head head = {source + place.offset + token * place.token + number * place.head, norm,
                 heads->cos + places->cos_offset + token * places->cos_token,
                 heads->sin + places->sin_offset + token * places->sin_token, 1, size, place.is_rotated ? ROTARY : 0};
    if (NORMED && norm) {
        float8 squares = 0;
        _Pragma("unroll 4") for (int column = 0; column < size; column += 8) {
            const float8 x = LOAD8(SOURCE, head.start, column);
            squares += x * x;
        }
        head.norm_factor = rsqrt(dot(squares.lo + squares.hi, (float4)1) / size + place.epsilon);
    }
    return head;
}

INLINE float8 normed_columns(const Head *head, int first) {
    const float8 x = LOAD8(SOURCE, head->start, first);
    return NORMED && head->norm ? x * head->norm_factor * LOAD8(f32, head->norm, first) : x;
}

// Eight columns as attention takes them, with zeros past the head's end.
INLINE float8 head_columns(const Head *head, int first) {
    if (first >= head->size) return 0;
    float8 x = normed_columns(head, first);
    if (ROTARY && first < head->rotary) {
        const bool is_early = first < ROTARY / 2;
        const float8 partners =
            INTERLEAVED ? x.s10325476 * (float8)(-1, 1, -1, 1, -1, 1, -1, 1)
                        : normed_columns(head, first + (is_early ? ROTARY : -ROTARY) / 2) * (is_early ? -1.0f : 1.0f);
        x = x * LOAD8(f32, head->cos, first) + partners * LOAD8(f32, head->sin, first);
    }
    return WIDEN8(ELEMENT, NARROW8(ELEMENT, x));
}

INLINE Scale scale_of_head(const Head *head) {
    float8 low = 0, high = 0;
    _Pragma("nounroll") for (int first = 0; first < head->size; first += 8) {
        const float8 x = head_columns(head, first);
        low = fmin(low, x);
        high = fmax(high, x);
    }
    const float4 lows = fmin(low.lo, low.hi), highs = fmax(high.lo, high.hi);
    const float lowest = fmin(fmin(lows.x, lows.y), fmin(lows.z, lows.w));
    return scale_with(step_for(lowest, fmax(fmax(highs.x, highs.y), fmax(highs.z, highs.w))), lowest);
}

INLINE void store_head(const Head *head, global uchar *cache, TokenPiece own, int slot) {
    Scale scale = {0, 0};
    if (QUANTISED) scale = scale_of_head(head);
    _Pragma("nounroll") for (; own.piece < own.width; own.piece += HEAD_SHARERS) {
        if (!QUANTISED) {
            store_floats(cache, own, slot, head_columns(head, 8 * own.piece));
            continue;
        }
        uint8 words = 0;
        _Pragma("nounroll") for (int part = 0; part < PACK; part++)
            words |= encode_part(head_columns(head, FIRST_COLUMN(own, part)), part, scale);
        store_codes(cache, own, slot, words, scale);
    }
}

// One of HEAD_TASKS. The queries go to [GROUP, K_HEAD_SIZE] at `place` in their buffer. A slot of -1 stores nothing.
INLINE void prepare_head(const NewHeads *heads, long token, int kv_head, int task, long place, int slot) {
    const int member = task / HEAD_SHARERS, sharer = task % HEAD_SHARERS;
    if (member < GROUP) {
        const Head head = open_head(heads, heads->query, heads->query_norm, heads->places.query, token,
                                    kv_head * GROUP + member, K_HEAD_SIZE);
        global ELEMENT *query = heads->queries + (place * GROUP + member) * K_HEAD_SIZE;
        for (int first = 8 * sharer; first < K_HEAD_SIZE; first += 8 * HEAD_SHARERS)
            STORE8(ELEMENT, query, first, head_columns(&head, first));
    } else if (heads->key && slot >= 0) {
        const bool is_value = member > GROUP;
        const int size = is_value ? V_HEAD_SIZE : K_HEAD_SIZE;
        const TokenPiece own = {token, kv_head, sharer, size, PIECES_OF(size), is_value};
        const Head head = is_value
            ? open_head(heads, heads->value, heads->value_norm, heads->places.value, token, kv_head, V_HEAD_SIZE)
            : open_head(heads, heads->key, heads->key_norm, heads->places.key, token, kv_head, K_HEAD_SIZE);
        store_head(&head, is_value ? heads->values : heads->keys, own, slot);
    }
}
