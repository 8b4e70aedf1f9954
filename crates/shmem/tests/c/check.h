/* What every test program shares. Each runs on any number of PEs, and exits with 0 only if all its checks hold. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int me, pes, left, right;

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "PE %d: %s:%d: %s: not so: %s\n", me, __FILE__, __LINE__, __func__, #condition); \
            shmem_global_exit(1); \
        } \
    } while (0)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static inline void begin(void)
{
    shmem_init();
    me = shmem_my_pe();
    pes = shmem_n_pes();
    left = (me + pes - 1) % pes;
    right = (me + 1) % pes;
}

static inline unsigned char pattern(size_t at, int seed) { return (unsigned char)(at + at / 251 + 37 * seed + 1); }

static inline void fill(unsigned char *bytes, size_t len, int seed)
{
    for (size_t at = 0; at < len; at++) bytes[at] = pattern(at, seed);
}

/* From the end, which arrives last. */
static inline int holds(const unsigned char *bytes, size_t len, int seed)
{
    while (len--)
        if (bytes[len] != pattern(len, seed)) return 0;
    return 1;
}

#define BITWISE_ATOMIC_TYPES(X) X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long) \
    X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define ATOMIC_TYPES(X) BITWISE_ATOMIC_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define EXTENDED_ATOMIC_TYPES(X) ATOMIC_TYPES(X) X(float, float) X(double, double)
#define RMA_TYPES(X) EXTENDED_ATOMIC_TYPES(X) X(longdouble, long double) X(char, char) X(schar, signed char) X(short, short) \
    X(uchar, unsigned char) X(ushort, unsigned short) X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)
