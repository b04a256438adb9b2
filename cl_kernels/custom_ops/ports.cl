// The tensors of a custom layer, as OpenVINO's GPU plugin describes them.
//
// A port is INPUT0, INPUT1, ... or OUTPUT0, and has four axes. The plugin defines its sizes and pitches as
// array literals, and compiles again when they change. A port may be a view into a larger tensor.
//
// The plugin wants one kernel in a program, so each entry point in this folder has a file of its own.
// ALIGNED comes before this file, and applies IN_WHOLE_PIECES to the ports that hold vectors.

#include "include/defines.cl"

#define EXTENT(port, axis) ((int)(PASTE(port, _DIMS))[axis])
#define PITCH(port, axis) (EXTENT(port, axis) == 1 ? 0L : (long)(PASTE(port, _PITCHES))[axis])  // 0 broadcasts
#define SKIPPED(port, axis) ((long)(PASTE(port, _PITCHES))[axis] * (PASTE(port, _LOWER_PADDING))[axis])
#define START(port) (SKIPPED(port, 0) + SKIPPED(port, 1) + SKIPPED(port, 2) + SKIPPED(port, 3))

// item.cl's Layout of a port whose tokens lie along this axis.
#define LAYOUT(port, token_axis) {START(port), PITCH(port, 0), PITCH(port, 1), PITCH(port, token_axis)}
#define IN_WHOLE_PIECES(port) \
    ((START(port) | PITCH(port, 0) | PITCH(port, 1) | PITCH(port, 2) | K_HEAD_SIZE | V_HEAD_SIZE) % 8 == 0)

// Stops the build, rather than reading halves as floats or floats as halves.
#define HOLDS_ELEMENTS(port) \
    typedef char PASTE(port, _needs_another_precision_hint)[sizeof(PASTE(port, _TYPE)) == sizeof(ELEMENT) ? 1 : -1]

// Vectors are converted as they are read from a port. With its layout known, most take one load for eight elements.
#undef LOAD8_RAGGED
#define LOAD8_RAGGED(type, from, index, size) \
    (!ALIGNED ? PASTE(load8_ragged_, type)(from, index, size) : (index) < (size) ? LOAD8(type, from, index) : (float8)0)
