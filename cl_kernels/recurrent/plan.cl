// A step as the recurrent kernels see it. plan.py writes the table.
//
// First come the step's chunks, one for each sequence and the longest first. Then come the runs that cut
// the long ones up for the convolution: one at every RUN-th token after a chunk's first. The rest is empty.

typedef struct __attribute__((aligned(16))) {
    int first;   // token
    int count;   // of tokens from there to the end of the chunk; 0 in an empty entry
    int source;  // the slot of the state before the chunk, or -1 for a state of zeros
    int target;  // the slot for the state after it; -1 in a run, and in an empty entry
} Chunk;

// Where a matrix [tokens, width] of f32 lies in its buffer.
typedef struct {
    long offset, stride;
} Place;

#define ROW(buffer, place, token) ((buffer) + (place).offset + (token) * (place).stride)

// The work-groups along axis 1 take turns at the table's entries.
#define OWN_ENTRIES(index, entries) for (int index = get_group_id(1); index < (entries); index += get_num_groups(1))
