// A file lists the defines that it takes with these. A missing or wrong one stops the build, and is named.

#include "include/elements.cl"

#define TAKES(name, condition) typedef char PASTE(name##_is_wrong_in_line_, __LINE__)[(condition) ? 1 : -1]
#define TAKES_FLAG(name) typedef char PASTE(name##_is_no_flag_in_line_, __LINE__)[(name) == !!(name) ? 1 : -1]
#define TAKES_TYPE(name) typedef name PASTE(name##_in_line_, __LINE__)
#define IS_POWER_OF_2(x) ((x) > 0 && ((x) & ((x) - 1)) == 0)
