// The tensors of a custom layer, as OpenVINO's GPU plugin describes them.
//
// A port is INPUT0, INPUT1, ... or OUTPUT0, and has four axes. The plugin defines its sizes and pitches as
// array literals, and compiles again when they change. A port may be a view into a larger tensor.
//
// The plugin wants one kernel in a program, so each entry point in this folder has a file of its own.

#include "include/elements.cl"

#define EXTENT(port, axis) ((int)(PASTE(port, _DIMS))[axis])
#define PITCH(port, axis) (EXTENT(port, axis) == 1 ? 0L : (long)(PASTE(port, _PITCHES))[axis])  // 0 broadcasts
#define SKIPPED(port, axis) ((long)(PASTE(port, _PITCHES))[axis] * (PASTE(port, _LOWER_PADDING))[axis])
#define START(port) (SKIPPED(port, 0) + SKIPPED(port, 1) + SKIPPED(port, 2) + SKIPPED(port, 3))

// item.cl's Layout of a port whose tokens lie along this axis.
#define LAYOUT(port, token_axis) {START(port), PITCH(port, 0), PITCH(port, 1), PITCH(port, token_axis)}
#define IN_WHOLE_PIECES(port) \
    ((START(port) | PITCH(port, 0) | PITCH(port, 1) | PITCH(port, 2) | EXTENT(port, 3)) % 8 == 0)

// Stops the build, rather than reading halves as floats.
#define REQUIRE_F32(port) typedef char PASTE(port, _must_be_f32)[sizeof(PASTE(port, _TYPE)) == 4 ? 1 : -1]
