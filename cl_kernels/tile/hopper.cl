// Hopper's asynchronous instructions: warpgroup products, and barriers in local memory.
//
// A warpgroup is four subgroups. Its product is 64 rows high, and each subgroup holds 16 of them as the
// tiles of mma.cl. Operands in local memory are panels (pieces.cl), plain or swizzled; wgmma reads both.
//
// The driver compiles for sm_90, which lacks some of these, but it loads PTX for sm_90a. So they pass the
// compiler inside comments, which program_cache.py opens before it loads the PTX again.

#include "tile/mma_ptx.cl"
#include "tile/mma.cl"

#define SM_90A(text) "/*sm_90a " text " sm_90a*/"
#define WARPGROUP 128

// Shows the compiler that all lanes have this value, so that what depends on it goes to uniform registers.
INLINE int uniform(int x) { return as_int(lane_read(as_float(x), 0)); }
INLINE int warpgroup(void) { return uniform(work_item() / WARPGROUP); }

INLINE bool any_lane(bool x) {
    int any;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.b32 %0, 1, 0, p; }"
                 : "=r"(any) : "r"((int)x));
    return any;
}

// Each warpgroup needs a `barrier` of its own. any_lane shows the assembler that the answer is uniform.
INLINE bool any_in_warpgroup(int barrier, bool x) {
    int any;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.b32 %0, 1, 0, p; }"
                 : "=r"(any) : "r"(barrier), "r"((int)x));
    return any_lane(any);
}

#define give_up_registers(left) asm volatile(SM_90A("setmaxnreg.dec.sync.aligned.u32 %0;") :: "n"(left))
#define take_registers(total) asm volatile(SM_90A("setmaxnreg.inc.sync.aligned.u32 %0;") :: "n"(total))

// PTX's mbarrier. It flips its phase each time that `count` work-items have arrived and their copies have landed.
typedef ulong Signal;

INLINE void init_signal(local Signal *signal, int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(local_address(signal)), "r"(count) : "memory");
}

INLINE void arrive(local Signal *signal) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(local_address(signal)) : "memory");
}

// Arrives when this work-item's copy_piece calls have landed. Its plain stores are not covered.
INLINE void arrive_after_copies(local Signal *signal) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(local_address(signal)) : "memory");
}

// Waits until the signal has flipped `flips` times; it must not be more than one flip away.
INLINE void await_signal(local Signal *signal, uint flips) {
    asm volatile("{ .reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra retry; }"
                 :: "r"(local_address(signal)), "r"(~flips & 1) : "memory");
}

// Makes what was stored or copied by work-items visible to products.
INLINE void async_fence(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Some work-items fill the stages of a ring, and two warpgroups consume them.
// A stage is `full` once for each time that it is filled, and then `free` once.
typedef struct {
    Signal full, free;
} Signals;

INLINE void init_ring(local Signals *ring, int stages, int producers) {
    UNROLL for (int stage = 0; stage < stages; stage++) {
        init_signal(&ring[stage].full, producers);
        init_signal(&ring[stage].free, 2 * WARPGROUP / LANES);
    }
}

// A barrier for the two that consume.
INLINE void consumers_meet(void) { asm volatile("bar.sync 1, 256;" ::: "memory"); }

// `use` counts the ring's fillings from the start of the kernel.
INLINE void await_free(local Signals *ring, int stages, uint use) {
    await_signal(&ring[use % stages].free, use / stages);
}
INLINE void await_full(local Signals *ring, int stages, uint use) {
    await_signal(&ring[use % stages].full, use / stages + 1);
}

INLINE void release(local Signals *ring, int stages, uint use) {
    if (lane() == 0) arrive(&ring[use % stages].free);
}

// A panel as wgmma sees it: where it starts, and two distances between its blocks. All count in pieces.
typedef struct {
    uint start_and_leading, stride;
    int width;
    bool swizzled;  // then the panel must be aligned to 1,024 bytes
} Operand;

INLINE Operand make_operand(local const void *panel, int width, bool swizzled, int leading, int stride) {
    Operand operand = {(local_address(panel) & 0x3ffff) >> 4 | leading << 16, stride | swizzled << 30, width, swizzled};
    return operand;
}

// A panel whose rows run along the product's depth, as Q and K do.
INLINE Operand rows_along_depth(local const void *panel, int width, bool swizzled) {
    return make_operand(panel, width, swizzled, 8, 8 * width);
}

// A panel with one row for each depth, as V is.
INLINE Operand rows_across_depth(local const void *panel, int width, bool swizzled) {
    return swizzled ? make_operand(panel, width, true, 64, 8 * width) : make_operand(panel, width, false, 8 * width, 8);
}

INLINE ulong describe(Operand operand, int row, int column) {
    int start = operand.swizzled ? swizzled_index(operand.width, row, column / 8)
                                 : piece_index(operand.width, row, column / 8);
    return as_ulong((uint2)(operand.start_and_leading + start, operand.stride));
}

// Products run in the background between these calls, in batches.
INLINE void begin_products(void) { asm volatile(SM_90A("wgmma.fence.sync.aligned;") ::: "memory"); }
INLINE void commit_products(void) { asm volatile(SM_90A("wgmma.commit_group.sync.aligned;") ::: "memory"); }
#define await_products(batches_left) \
    asm volatile(SM_90A("wgmma.wait_group.sync.aligned " #batches_left ";") ::: "memory")

#define SUMS_1(s)                                                                       \
    "+f"((s)->at[0][0]), "+f"((s)->at[0][1]), "+f"((s)->at[1][0]), "+f"((s)->at[1][1]), \
    "+f"((s)->at[0][2]), "+f"((s)->at[0][3]), "+f"((s)->at[1][2]), "+f"((s)->at[1][3])
#define SUMS_2(s) SUMS_1(s), SUMS_1(s + 1)
#define SUMS_4(s) SUMS_2(s), SUMS_2(s + 2)
#define SUMS_8(s) SUMS_4(s), SUMS_4(s + 4)
#define SUMS_16(s) SUMS_8(s), SUMS_8(s + 8)
#define NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_2 NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_4 NAMES_2 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_8 NAMES_4 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                        ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_16 NAMES_8 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
                         ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
                         ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107" \
                         ", %108, %109, %110, %111, %112, %113, %114, %115, %116, %117" \
                         ", %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(columns, names) \
    "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." PTX_OPERAND "." PTX_OPERAND " {" names "}, "
#define WITH_ADD(flag, text) SM_90A("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;" text " }")

// Keeps the compiler from moving uses of these sums across the calls above.
INLINE void pin_sums(Sums *sums, int tiles) {
    UNROLL for (int tile = 0; tile < tiles; tile++) asm volatile("" : SUMS_1(sums + tile) :: "memory");
}

// Neither the compiler nor the assembler moves work across keep_order(), if what it makes is `pinned`. The
// instruction only counts an event for profilers.
INLINE void keep_order(void) { asm volatile("pmevent 0;" ::: "memory"); }
INLINE float pinned(float x) {
    asm volatile("" : "+f"(x));
    return x;
}

INLINE Left pinned_left(Left x) {
    uint a = x.x, b = x.y, c = x.z, d = x.w;
    asm volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d));
    return (Left)(a, b, c, d);
}

// sums = left x right^T, or += if `add`; for 4, 8 or 16 tiles. Both are described rows_along_depth.
INLINE void multiply_panels(Sums *sums, int tiles, ulong left, ulong right, bool add) {
    if (tiles == 16)
        asm volatile(WITH_ADD("%130", WGMMA(256, NAMES_16) "%128, %129, add, 1, 1, 0, 0;")
                     : SUMS_16(sums) : "l"(left), "l"(right), "r"((int)add));
    else if (tiles == 8)
        asm volatile(WITH_ADD("%66", WGMMA(128, NAMES_8) "%64, %65, add, 1, 1, 0, 0;")
                     : SUMS_8(sums) : "l"(left), "l"(right), "r"((int)add));
    else
        asm volatile(WITH_ADD("%34", WGMMA(64, NAMES_4) "%32, %33, add, 1, 1, 0, 0;")
                     : SUMS_4(sums) : "l"(left), "l"(right), "r"((int)add));
}

// sums = left x right, or += if `add`; for any number of tiles, from `row` on of rows_across_depth.
INLINE void multiply_by_panel(Sums *sums, int tiles, Left left, Operand right, int row, bool add) {
#define OPERANDS(tile) \
    "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(describe(right, row, 16 * (tile))), "r"((int)add)
    UNROLL for (int tile = 0; tile < tiles / 8 * 8; tile += 8)
        asm volatile(WITH_ADD("%69", WGMMA(128, NAMES_8) "{%64, %65, %66, %67}, %68, add, 1, 1, 1;")
                     : SUMS_8(sums + tile) : OPERANDS(tile));
    UNROLL for (int tile = tiles / 8 * 8; tile < tiles / 4 * 4; tile += 4)
        asm volatile(WITH_ADD("%37", WGMMA(64, NAMES_4) "{%32, %33, %34, %35}, %36, add, 1, 1, 1;")
                     : SUMS_4(sums + tile) : OPERANDS(tile));
    UNROLL for (int tile = tiles / 4 * 4; tile < tiles; tile++)
        asm volatile(WITH_ADD("%13", WGMMA(16, NAMES_1) "{%8, %9, %10, %11}, %12, add, 1, 1, 1;")
                     : SUMS_1(sums + tile) : OPERANDS(tile));
#undef OPERANDS
}

// sums += left x right^T, for up to 16 tiles, from `column` on of rows_along_depth. Each bit of `tiles` is one product.
INLINE void multiply_by_rows(Sums *sums, int tiles, Left left, Operand right, int column) {
#define PRODUCT(count, rows, operands)                                             \
    if (tiles & count)                                                             \
        asm volatile(SM_90A(WGMMA(rows, NAMES_##count) operands ", 1, 1, 1, 0;")   \
                     : SUMS_##count(sums + (tiles & -2 * count))                   \
                     : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w),         \
                       "l"(describe(right, 16 * (tiles & -2 * count), column)))
    PRODUCT(16, 256, "{%128, %129, %130, %131}, %132");
    PRODUCT(8, 128, "{%64, %65, %66, %67}, %68");
    PRODUCT(4, 64, "{%32, %33, %34, %35}, %36");
    PRODUCT(2, 32, "{%16, %17, %18, %19}, %20");
    PRODUCT(1, 16, "{%8, %9, %10, %11}, %12");
#undef PRODUCT
}
