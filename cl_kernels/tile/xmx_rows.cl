// multiply_rows<n>: xmx_multiply_add with 1, 2, 4 or 8 rows. Include it after the machine's header.

#if LANES == 8
#define XMX_LEFT(rows) int##rows
#else
#define XMX_LEFT(rows) short##rows
#endif

#if CHECK_LANES  // the rows do not touch each other, so fewer are the first of eight
#define DEFINE_XMX_ROWS(count, rows, first)                                               \
    typedef XMX_LEFT(rows) XmxLeft##count;                                                \
    INLINE float##rows multiply_rows##count(XmxLeft##count a, int8 b, float##rows sums) { \
        XMX_LEFT(8) all_a = 0;                                                            \
        float8 all_sums = 0;                                                              \
        all_a.first = a, all_sums.first = sums;                                           \
        return xmx_multiply_add(all_a, b, all_sums).first;                                \
    }
#else
#define DEFINE_XMX_ROWS(count, rows, first)                                                        \
    typedef XMX_LEFT(rows) XmxLeft##count;                                                         \
    float##rows __attribute__((overloadable)) xmx_multiply_add(XmxLeft##count, int8, float##rows); \
    INLINE float##rows multiply_rows##count(XmxLeft##count a, int8 b, float##rows sums) {          \
        return xmx_multiply_add(a, b, sums);                                                       \
    }
#endif
DEFINE_XMX_ROWS(1, , s0)
DEFINE_XMX_ROWS(2, 2, s01)
DEFINE_XMX_ROWS(4, 4, s0123)
DEFINE_XMX_ROWS(8, 8, s01234567)
