// A subgroup's part of one step: its queries by the keys, the softmax, and the weights by the values.

#include "attention/intel/workspace.cl"

// Tiles of depth that are multiplied in one go. Without matrix units, more than one take too many registers.
#define DEPTH_RUN (UNROLL_DEPTH > 1 ? LOADED_TILES : 1)

// scores += queries x keys^T, over DEPTH_RUN tiles of depth.
INLINE void multiply_keys(Sums scores[ROW_TILES][KEY_TILES], const Source *keys, const Held *held,
                          local const LocalLeft *others, uint depth, bool is_held) {
    Left queries[DEPTH_RUN][ROW_TILES];
    EACH(i, DEPTH_RUN) EACH(r, ROW_TILES)
        queries[i][r] = is_held ? held->queries[r][depth + i]
                                : read_ints8(others + r * LOCAL_DEPTH + depth + i - HELD_DEPTH);
    EACH(tile, KEY_TILES) EACH(h, 2) {
        const EightRows words = load_words(&keys[tile], false, depth, h);
        EACH(i, DEPTH_RUN) {
            const Right right = right_of(&keys[tile], false, words, h, (depth + i) % LOADED_TILES);
            EACH(r, ROW_TILES) multiply_add(&scores[r][tile], &queries[i][r], &right, h);
        }
    }
}

// weights = softmax(queries x keys^T), and the output so far follows their maximum.
INLINE void weigh_keys(const Tensors *t, const Item *item, local Workspace *space, Held *held, int step,
                       Left weights[KEY_TILES][ROW_TILES], float decay[ROW_TILES][HELD_ROWS]) {
    Source keys[KEY_TILES];
    Sums scores[ROW_TILES][KEY_TILES];
    EACH(tile, KEY_TILES) {
        keys[tile] = open_page(t, item, &space->inputs.stages, step, tile, false);
        EACH(r, ROW_TILES) EACH_HELD(i, j) scores[r][tile].at[i][j] = 0;
    }
    local const LocalLeft *others = local_queries(item, space, step);
    EACH(run, HELD_DEPTH / DEPTH_RUN) multiply_keys(scores, keys, held, others, run * DEPTH_RUN, true);
    ALONG_DEPTH(run, LOCAL_DEPTH / DEPTH_RUN)
        multiply_keys(scores, keys, held, others, HELD_DEPTH + run * DEPTH_RUN, false);

    EACH(r, ROW_TILES) {
        softmax_step(t, item, &held->softmax[r], scores[r], own_key(item, step, 0), decay[r]);
        EACH(tile, KEY_TILES) weights[tile][r] = to_left(scores[r][tile]);
        bool decays = false;
        EACH(i, HELD_ROWS) decays |= decay[r][i] != 1;
        if (sub_group_any(decays)) EACH(v, HELD_WIDTH) scale_rows(&held->output[r][v], decay[r]);
    }
}

// An unused slot may hold NaN, which a weight of zero would not cancel. Codes get a scale of zero instead.
INLINE EightRows zero_absent(EightRows values, const Item *item, int key, int h) {
    uint kept = 0;
    if (IS_TRANSPOSED(true))
        EACH_WORD(j) kept |= has_key(item, key + held_place(opaque_lane(key), j)) ? 0xffffu << 16 * j : 0;
    else
        kept = has_key(item, key + 8 * h + opaque_lane(key)) ? -1 : 0;
    EACH(row, 8) values[row] &= IS_TRANSPOSED(true) ? kept : intel_sub_group_shuffle(kept, row);
    return values;
}

// output += weights x values, in LOADED_TILES tiles from the subgroup's v-th. A row tile's are `stride` apart.
INLINE void multiply_page(Sums *output, int stride, const Left *weights, const Source *values, const Item *item,
                          int key, int v, bool masked) {
    int first = own_v_tile(item) + v;
    if (OWN_WIDTH * VALUE_GROUPS > WIDTH_TILES) first = min(first, WIDTH_TILES - LOADED_TILES);
    EACH(h, 2) {
        EightRows words = load_words(values, true, first, h);
        if (masked && !QUANTISED) words = zero_absent(words, item, key, h);
        EACH(part, LOADED_TILES) {
            const Right right = right_of(values, true, words, h, part);
            EACH(r, ROW_TILES) multiply_add(&output[r * stride + part], &weights[r], &right, h);
        }
    }
}

// output = output * decay + weights x values. The tiles in registers have had their decay.
INLINE void multiply_values(const Tensors *t, const Item *item, local Workspace *space, Held *held, int step,
                            Left weights[KEY_TILES][ROW_TILES], float decay[ROW_TILES][HELD_ROWS], bool masked) {
    EACH(tile, KEY_TILES) {
        const int key = own_key(item, step, tile);
        const Source values = open_page(t, item, &space->inputs.stages, step, tile, true);
        UNROLLED for (int v = 0; v < HELD_WIDTH; v += LOADED_TILES)
            multiply_page(&held->output[0][v], OWN_WIDTH, weights[tile], &values, item, key, v, masked);
        _Pragma("nounroll") for (int v = HELD_WIDTH; v < OWN_WIDTH; v += LOADED_TILES) {
            Sums output[ROW_TILES][LOADED_TILES];
            EACH(r, ROW_TILES) EACH(part, LOADED_TILES) {
                output[r][part] = read_sums(local_output(item, space, r, v + part));
                if (tile == 0) scale_rows(&output[r][part], decay[r]);
            }
            multiply_page(output[0], LOADED_TILES, weights[tile], &values, item, key, v, masked);
            EACH(r, ROW_TILES) EACH(part, LOADED_TILES)
                write_sums(local_output(item, space, r, v + part), output[r][part]);
        }
    }
}
