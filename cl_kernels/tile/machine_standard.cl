// Copies, maths and signalling in standard OpenCL C. machine_nvidia.cl has the same functions.

#include "tile/pieces.cl"

// Copies to local memory, or writes zeros and reads nothing if `present` is false. The data is there
// once the copies are committed, awaited, and the work-group has passed a barrier.
#define COPY_OR_ZERO(name, Type, Bits)                                            \
    INLINE void name(local Type *to, global const Type *from, bool present) {     \
        Bits bits = 0;                                                            \
        if (present) bits = *(global const Bits *)from;                           \
        *(local Bits *)to = bits;                                                 \
    }
COPY_OR_ZERO(copy_piece, Piece, Piece)
COPY_OR_ZERO(copy_operand_piece, OperandPiece, OperandPiece)
COPY_OR_ZERO(copy_index, int, int)
COPY_OR_ZERO(copy_scale, Scale, Pair)

INLINE void commit_copies(void) {}
#define await_copies(batches_left_in_flight)

INLINE float fast_exp2(float x) { return exp2(x); }  // a native_exp2 may have only 12 bits

// atomic_inc, after which a work-group sees what those before it wrote. OpenCL 1.2 promises less, so only
// tests rely on that here.
INLINE int count_arrival(global int *counter) {
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    return atomic_inc(counter);
}

// Starts to bring a cache line from memory.
INLINE void warm_line(global const void *line) {}

// Reads a piece that nobody will read again soon.
INLINE Piece stream_piece(global const Piece *from) { return *from; }
