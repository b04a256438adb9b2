// A short causal convolution, each channel on its own:
//
//     out[t] = activation(bias + sum over j of weights[j] * x[t - (TAPS - 1) + j])
//
//   x, out    f32 [tokens, channels]
//   weights   f32 [TAPS + 1, channels], the bias last
//   states    f32 [slots, HISTORY, channels]: a sequence's last rows of x, the oldest first
//
// A work-item takes one channel of up to RUN tokens. Only a chunk's first tokens look back into the state, so
// the work-item that has those also writes the new state, and no other touches it.

#include "include/defines.cl"
#include "recurrent/plan.cl"

TAKES(TAPS, TAPS >= 1);
TAKES(RUN, RUN >= TAPS - 1);
TAKES(HISTORY, HISTORY >= MAX(TAPS - 1, 1));
TAKES_FLAG(SILU);

typedef struct {
    Place x, out;
    int channels, entries;
} Sizes;

// One channel, from the entry's first token on.
typedef struct {
    global const float *x;
    global float *out, *states;
    float weights[TAPS + 1];
} Channel;

// x at a position that counts from the entry's first token, and may lie before it.
INLINE float x_at(const Channel *at, const Sizes *size, Chunk chunk, int position) {
    if (position >= 0 || chunk.target < 0) return at->x[position * size->x.stride];
    return chunk.source < 0 ? 0 : at->states[((long)chunk.source * HISTORY + HISTORY + position) * size->channels];
}

// All the loads come before the first store, so that they are in flight together.
INLINE void convolve(const Channel *at, const Sizes *size, Chunk chunk) {
    float window[TAPS - 1 + RUN], history[HISTORY];
    UNROLL for (int i = 0; i < TAPS - 1 + RUN; i++)
        window[i] = i - (TAPS - 1) < chunk.count ? x_at(at, size, chunk, i - (TAPS - 1)) : 0;
    if (chunk.target >= 0) {
        UNROLL for (int i = 0; i < HISTORY; i++) history[i] = x_at(at, size, chunk, chunk.count - HISTORY + i);
        UNROLL for (int i = 0; i < HISTORY; i++)
            at->states[((long)chunk.target * HISTORY + i) * size->channels] = history[i];
    }
    UNROLL for (int t = 0; t < RUN; t++) if (t < chunk.count) {
        float sum = at->weights[TAPS];
        UNROLL for (int j = 0; j < TAPS; j++) sum += at->weights[j] * window[t + j];
        at->out[t * size->out.stride] = SILU ? sum / (1 + exp(-sum)) : sum;
    }
}

kernel void convolution(global const float *x, global const float *weights, global float *out, global float *states,
                        global const Chunk *plan, const Sizes size) {
    const int channel = get_global_id(0);
    if (channel >= size.channels) return;
    Channel at;
    at.states = states + channel;
    UNROLL for (int j = 0; j <= TAPS; j++) at.weights[j] = weights[j * size.channels + channel];

    OWN_ENTRIES(index, size.entries) {
        const Chunk chunk = plan[index];
        if (!chunk.count) break;
        at.x = ROW(x, size.x, chunk.first) + channel;
        at.out = ROW(out, size.out, chunk.first) + channel;
        // With a constant count, a decode step skips the other tokens' tests.
        const Chunk one_token = {chunk.first, 1, chunk.source, chunk.target};
        if (chunk.count == 1) convolve(&at, &size, one_token);
        else convolve(&at, &size, chunk);
    }
}
