/* Atomics, locks, waits and tests. */
#include "check.h"

#define EXTENDED(name, type) \
    { \
        static type word[2]; \
        type got; \
        shmem_##name##_atomic_set(word, -2, right); \
        shmem_fence(); \
        CHECK(shmem_atomic_swap(word, 5, right) == (type)-2); \
        shmem_atomic_swap_nbi(SHMEM_CTX_DEFAULT, &got, word, 6, right); \
        shmem_quiet(); \
        CHECK(got == 5 && shmem_atomic_fetch(word, right) == 6 && shmem_##name##_fetch(word + 1, right) == 0); \
    }

#define STANDARD(name, type) \
    { \
        static type word, total; \
        type got[3]; \
        CHECK(shmem_atomic_fetch_inc(&word, right) == 0 && shmem_##name##_fadd(&word, -3, right) == 1); \
        CHECK(shmem_atomic_compare_swap(&word, 0, 9, right) == (type)-2); \
        CHECK(shmem_##name##_atomic_compare_swap(&word, -2, 9, right) == (type)-2); \
        shmem_atomic_fetch_add_nbi(got, &word, 2, right); \
        shmem_fence(); \
        shmem_atomic_compare_swap_nbi(got + 1, &word, 11, 1, right); \
        shmem_fence(); \
        shmem_atomic_fetch_nbi(got + 2, &word, right); \
        shmem_atomic_add(&total, me, 0); \
        shmem_atomic_inc(&total, 0); \
        shmem_barrier_all(); \
        CHECK(got[0] == 9 && got[1] == 11 && got[2] == 1 && (me || total == (type)(pes * (pes + 1) / 2))); \
    }

#define BITWISE(name, type) \
    { \
        static type word; \
        shmem_atomic_or(&word, 12, right); \
        shmem_fence(); \
        shmem_##name##_atomic_xor(&word, 5, right); \
        shmem_fence(); \
        CHECK(shmem_atomic_fetch_and(&word, 3, right) == 9 && shmem_atomic_fetch_or(&word, 6, right) == 1); \
        CHECK(shmem_atomic_fetch_xor(&word, 1, right) == 7 && shmem_atomic_fetch(&word, right) == 6); \
    }

#define WAITS(name, type) \
    { \
        static type words[4]; \
        const type wanted[4] = {0, 7, 0, -1}; \
        const int ends[4] = {0, 1, 1, 0}, none[4] = {1, 1, 1, 1}; \
        size_t found[4], seen = 0; \
        CHECK(!shmem_test(words + 1, SHMEM_CMP_EQ, 7) && shmem_test_any(words, 4, NULL, SHMEM_CMP_NE, 0) == SIZE_MAX); \
        shmem_barrier_all(); \
        shmem_p(words + 1, 7, right); \
        shmem_p(words + 3, -1, right); \
        CHECK(shmem_wait_until_any(words, 4, ends, SHMEM_CMP_NE, 0) == 3); \
        shmem_##name##_wait_until_all_vector(words, 4, NULL, SHMEM_CMP_EQ, wanted); \
        CHECK(shmem_test(words + 3, SHMEM_CMP_LT, 1) == ((type)-1 < 1) && shmem_test(words + 1, SHMEM_CMP_LE, 7)); \
        CHECK(shmem_wait_until_some(words, 4, found, NULL, SHMEM_CMP_NE, 0) == 2 && found[0] + found[1] == 4); \
        CHECK(shmem_test_some_vector(words, 4, found, ends, SHMEM_CMP_GT, wanted) == 0); \
        CHECK(shmem_test_all(words, 4, none, SHMEM_CMP_EQ, 9) && !shmem_test_all(words, 4, NULL, SHMEM_CMP_EQ, 0)); \
        CHECK(shmem_wait_until_any(words, 4, none, SHMEM_CMP_EQ, 9) == SIZE_MAX); \
        for (int k = 0; k < 200; k++) seen |= 1 << shmem_test_any_vector(words, 4, NULL, SHMEM_CMP_GE, wanted); \
        CHECK(seen == 15); \
    }

static void locks(void)
{
    static long lock, counter;
    for (int round = 0; round < 20; round++) {
        if (round % 4) shmem_set_lock(&lock);
        else while (shmem_test_lock(&lock)) {}
        shmem_long_p(&counter, shmem_long_g(&counter, pes - 1) + 1, pes - 1);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&counter, pes - 1) == 20 * pes && lock == 0);
}

/* PE 0 makes no call while the others count on its word, and they make none after their last increment. */
static void progress(void)
{
    enum { EACH = 300 };
    static long counter, done;
    shmem_barrier_all();
    for (int k = 0; k < EACH; k++) {
        if (k < EACH / 2) shmem_long_atomic_fetch_inc(&counter, 0);
        else shmem_long_atomic_inc(&counter, 0);
    }
    if (me == 0) {
        while (__atomic_load_n(&counter, __ATOMIC_ACQUIRE) != EACH * pes) {}
        for (int pe = 0; pe < pes; pe++) shmem_long_put_nbi(&done, &counter, 1, pe);
    }
    while (!__atomic_load_n(&done, __ATOMIC_ACQUIRE)) {}
    shmem_barrier_all();
    CHECK(shmem_long_g(&counter, 0) == EACH * pes);
}

int main(void)
{
    begin();
    EXTENDED_ATOMIC_TYPES(EXTENDED)
    ATOMIC_TYPES(STANDARD)
    BITWISE_ATOMIC_TYPES(BITWISE)
    ATOMIC_TYPES(WAITS) WAITS(short, short) WAITS(ushort, unsigned short)
    locks();
    progress();
    shmem_finalize();
}
