// Hopper's asynchronous instructions: warpgroup products, bulk copies, and barriers in local memory.
//
// A warpgroup is four subgroups. Its product is 64 rows high, and each subgroup holds 16 of them as the
// tiles of mma.cl. Operands in local memory are panels (pieces.cl), which is wgmma's layout without swizzle.
//
// The driver compiles for sm_90, which lacks some of these, but it loads PTX for sm_90a. So they pass the
// compiler inside comments, which program_cache.py opens before it loads the PTX again.

#include "tile/mma_ptx.cl"
#include "tile/mma.cl"

#define SM_90A(text) "/*sm_90a " text " sm_90a*/"
#define WARPGROUP 128

// Uniform by construction, which lets the compiler keep what depends on it in uniform registers.
INLINE int warpgroup(void) { return as_int(lane_read(as_float(work_item() / WARPGROUP), 0)); }

#define give_up_registers(left) asm volatile(SM_90A("setmaxnreg.dec.sync.aligned.u32 " #left ";"))
#define take_registers(total) asm volatile(SM_90A("setmaxnreg.inc.sync.aligned.u32 " #total ";"))

// A signal flips its phase each time that `count` work-items have arrived and their copies have landed.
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

// Makes what was stored or copied by work-items visible to products and bulk copies.
INLINE void async_fence(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The caller arrives afterwards.
INLINE void copy_bulk(local void *to, global const void *from, int size, local Signal *signal) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(local_address(to)), "l"(from), "r"(size), "r"(local_address(signal)) : "memory");
}

// Where an operand starts, and the distances between its 8 x 8 blocks along the depth and across it.
// Everything counts in pieces, so adding to a descriptor moves it by that many.
typedef ulong Descriptor;

INLINE Descriptor describe(local const void *start, int along_depth, int across) {
    return (local_address(start) & 0x3ffff) >> 4 | (uint)along_depth << 16 | (ulong)across << 32;
}

INLINE Descriptor advance(Descriptor descriptor, int pieces) {
    return as_ulong((uint2)((uint)descriptor + pieces, (uint)(descriptor >> 32)));
}

// Products run in the background between these calls, in batches.
INLINE void begin_products(void) { asm volatile(SM_90A("wgmma.fence.sync.aligned;") ::: "memory"); }
INLINE void commit_products(void) { asm volatile(SM_90A("wgmma.commit_group.sync.aligned;") ::: "memory"); }
#define await_products(batches_left) asm volatile(SM_90A("wgmma.wait_group.sync.aligned " #batches_left ";") ::: "memory")

#define SUMS_1(s)                                                                       \
    "+f"((s)->at[0][0]), "+f"((s)->at[0][1]), "+f"((s)->at[1][0]), "+f"((s)->at[1][1]), \
    "+f"((s)->at[0][2]), "+f"((s)->at[0][3]), "+f"((s)->at[1][2]), "+f"((s)->at[1][3])
#define SUMS_4(s) SUMS_1(s), SUMS_1(s + 1), SUMS_1(s + 2), SUMS_1(s + 3)
#define SUMS_8(s) SUMS_4(s), SUMS_4(s + 4)
#define NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_4 NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19" \
                        ", %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_8 NAMES_4 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                        ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(columns, names) "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." PTX_OPERAND "." PTX_OPERAND " {" names "}, "

// Keeps the compiler from moving uses of these sums across the calls above.
INLINE void pin_sums(Sums *sums, int tiles) {
    UNROLL for (int tile = 0; tile < tiles; tile++) asm volatile("" : SUMS_1(sums + tile) :: "memory");
}

// sums = left x right^T, or += if `add`; for 4 or 8 tiles. Both operands' rows run along the depth.
INLINE void multiply_panels(Sums *sums, int tiles, Descriptor left, Descriptor right, bool add) {
    if (tiles == 8)
        asm volatile(SM_90A("{ .reg .pred add; setp.ne.b32 add, %66, 0;" WGMMA(128, NAMES_8) "%64, %65, add, 1, 1, 0, 0; }")
                     : SUMS_8(sums) : "l"(left), "l"(right), "r"((int)add));
    else
        asm volatile(SM_90A("{ .reg .pred add; setp.ne.b32 add, %34, 0;" WGMMA(64, NAMES_4) "%32, %33, add, 1, 1, 0, 0; }")
                     : SUMS_4(sums) : "l"(left), "l"(right), "r"((int)add));
}

// sums += left x right, for any number of tiles. The rows of `right` are the depth, as in V.
INLINE void multiply_add_panel(Sums *sums, int tiles, Left left, Descriptor right) {
#define OPERANDS(tile) "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(advance(right, 16 * (tile)))
    UNROLL for (int tile = 0; tile < tiles / 8 * 8; tile += 8)
        asm volatile(SM_90A(WGMMA(128, NAMES_8) "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;") : SUMS_8(sums + tile) : OPERANDS(tile));
    UNROLL for (int tile = tiles / 8 * 8; tile < tiles / 4 * 4; tile += 4)
        asm volatile(SM_90A(WGMMA(64, NAMES_4) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;") : SUMS_4(sums + tile) : OPERANDS(tile));
    UNROLL for (int tile = tiles / 4 * 4; tile < tiles; tile++)
        asm volatile(SM_90A(WGMMA(16, NAMES_1) "{%8, %9, %10, %11}, %12, 1, 1, 1, 1;") : SUMS_1(sums + tile) : OPERANDS(tile));
#undef OPERANDS
}
