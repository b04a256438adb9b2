// Chooses each token's experts (choices.cl) from its logits [tokens, experts], as routing.py describes.
// A work-group does one token.
//
// Nothing is sorted: an expert's place among the choices is the number of experts that beat it. That order is
// total whatever the logits are, so each place is written once, and with an expert's id.

#include "experts/choices.cl"

TAKES_TYPE(LOGITS);
TAKES(CAPACITY, CAPACITY % 8 == 0);  // at least the number of experts
TAKES(WORK_GROUP, WORK_GROUP >= 1);

// In the order of routing.py's names.
enum { SCORES_SOFTMAX, SCORES_SIGMOID, SCORES_LOGITS };
enum { NORMALISE_NOT, NORMALISE_SUM, NORMALISE_SOFTMAX };
enum { GROUP_MAX, GROUP_TOP2 };

typedef struct {
    Spacing logits;
    int scores, normalise, groups, top_groups, group_score;
    float epsilon, scale, dropped_key;
} Routing;

// Lists are read eight values at a time, so each is padded with a value that changes nothing.
#define SHARED(index, count) for (int index = get_local_id(0); index < (count); index += WORK_GROUP)
#define EACH_EIGHT(eight, count) _Pragma("unroll 4") for (int eight = 0; 8 * eight < (count); eight++)
#define LIST(name) local float name[CAPACITY] __attribute__((aligned(sizeof(float8))))

INLINE float8 eight_of(local const float *list, int eight) { return ((local const float8 *)list)[eight]; }

INLINE float largest(local const float *list, int count) {
    float8 eights = -INFINITY;
    EACH_EIGHT(eight, count) eights = fmax(eights, eight_of(list, eight));
    const float4 fours = fmax(eights.lo, eights.hi);
    return fmax(fmax(fours.x, fours.y), fmax(fours.z, fours.w));
}

INLINE float total(local const float *list, int count) {
    float8 sums = 0;
    EACH_EIGHT(eight, count) sums += eight_of(list, eight);
    const float4 fours = sums.lo + sums.hi;
    return (fours.x + fours.y) + (fours.z + fours.w);
}

// Of equal keys the first wins, as in OpenVINO's TopK.
INLINE int place_of(local const float *keys, int count, int index) {
    const float key = keys[index];
    int better = 0;
    EACH_EIGHT(eight, count) {
        float others[8];
        vstore8(eight_of(keys, eight), 0, others);
        UNROLL for (int i = 0; i < 8; i++) better += 8 * eight + i < index ? others[i] >= key : others[i] > key;
    }
    return better;
}

INLINE float comparable(float key) { return isnan(key) ? -INFINITY : key; }

INLINE float group_key(local const float *keys, int count, int group_score) {
    float best = -INFINITY, second = -INFINITY;
    for (int index = 0; index < count; index++) {
        second = fmax(second, fmin(best, keys[index]));
        best = fmax(best, keys[index]);
    }
    return group_score == GROUP_TOP2 ? comparable(best + second) : best;
}

kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) void route(
    global const LOGITS *logits, global const float *bias, Routing routing, CHOICE_PARAMETERS) {
    LIST(keys); LIST(scores); LIST(group_keys); LIST(chosen);
    const int token = get_group_id(0), experts = choices.experts, padded = ROUND_UP(experts, 8);
    const int group_size = experts / routing.groups;

    SHARED(expert, padded)
        keys[expert] = expert < experts ? LOAD(LOGITS, logits, AT(routing.logits, token, expert)) : -INFINITY;
    barrier(CLK_LOCAL_MEM_FENCE);
    const float highest = routing.scores == SCORES_SOFTMAX ? largest(keys, experts) : 0;
    SHARED(expert, padded) {
        float score = keys[expert];
        if (routing.scores == SCORES_SOFTMAX) score = exp(score - highest);
        if (routing.scores == SCORES_SIGMOID) score = 1 / (1 + exp(-score));
        scores[expert] = score;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const float divisor = routing.scores == SCORES_SOFTMAX ? total(scores, experts) : 1;
    SHARED(expert, experts) keys[expert] = comparable(scores[expert] / divisor + (bias ? bias[expert] : 0));
    barrier(CLK_LOCAL_MEM_FENCE);

    const int groups = routing.top_groups < routing.groups ? routing.groups : 0;
    SHARED(group, ROUND_UP(groups, 8))
        group_keys[group] =
            group < groups ? group_key(keys + group * group_size, group_size, routing.group_score) : -INFINITY;
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(expert, groups * group_size)
        if (place_of(group_keys, groups, expert / group_size) >= routing.top_groups) keys[expert] = routing.dropped_key;
    barrier(CLK_LOCAL_MEM_FENCE);

    SHARED(expert, experts) {
        const int choice = place_of(keys, experts, expert);
        if (choice < choices.top_k) {
            CHOSEN_ID(token, choice) = expert;
            chosen[choice] = scores[expert] / divisor;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(choice, choices.top_k) {
        const bool softmax = routing.normalise == NORMALISE_SOFTMAX;
        float top = -INFINITY, sum = 0;
        for (int each = 0; each < choices.top_k; each++) top = fmax(top, chosen[each]);
        for (int each = 0; each < choices.top_k; each++) sum += softmax ? exp(chosen[each] - top) : chosen[each];
        float weight = chosen[choice];
        if (softmax) weight = exp(weight - top) / sum;
        if (routing.normalise == NORMALISE_SUM) weight /= sum + routing.epsilon;
        CHOSEN_WEIGHT(token, choice) = weight * routing.scale;
    }
}
