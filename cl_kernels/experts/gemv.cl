// One product for a few tokens, which reads only the experts that they chose. See pair.cl.

#include "experts/pair.cl"

GEMV_KERNEL void experts_gemv(LAYER_PARAMETERS, Stack stack, int x_by_pair, CHOICE_PARAMETERS) {
    local Workspace space;
    Layer layer = LAYER;
    multiply_pair(&layer, &space, stack, x_by_pair, ids, routing_weights, choices);
}
