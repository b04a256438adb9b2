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

// x at a position that counts from the entry's first token, and may lie before it.
INLINE float x_at(global const float *x, global const float *states, Sizes size, Chunk chunk, int position) {
    if (position >= 0 || chunk.target < 0) return *ROW(x, size.x, chunk.first + position);
    return chunk.source < 0 ? 0 : states[((long)chunk.source * HISTORY + HISTORY + position) * size.channels];
}

kernel void convolution(global const float *x, global const float *weights, global float *out, global float *states,
                        global const Chunk *plan, Sizes size) {
    const int channel = get_global_id(0);
    if (channel >= size.channels) return;
    x += channel, out += channel, states += channel;
    float weight[TAPS + 1];
    UNROLL for (int j = 0; j <= TAPS; j++) weight[j] = weights[j * size.channels + channel];

    OWN_ENTRIES(index, size.entries) {
        const Chunk chunk = plan[index];
        if (!chunk.count) break;
        // All the loads come before the first store, so that they are in flight together.
        float window[TAPS - 1 + RUN], history[HISTORY];
        UNROLL for (int i = 0; i < TAPS - 1 + RUN; i++)
            window[i] = i - (TAPS - 1) < chunk.count ? x_at(x, states, size, chunk, i - (TAPS - 1)) : 0;
        if (chunk.target >= 0) {
            UNROLL for (int i = 0; i < HISTORY; i++) history[i] = x_at(x, states, size, chunk, chunk.count - HISTORY + i);
            UNROLL for (int i = 0; i < HISTORY; i++) states[((long)chunk.target * HISTORY + i) * size.channels] = history[i];
        }
        UNROLL for (int t = 0; t < RUN; t++) if (t < chunk.count) {
            float sum = weight[TAPS];
            UNROLL for (int j = 0; j < TAPS; j++) sum += weight[j] * window[t + j];
            *ROW(out, size.out, chunk.first + t) = SILU ? sum / (1 + exp(-sum)) : sum;
        }
    }
}
