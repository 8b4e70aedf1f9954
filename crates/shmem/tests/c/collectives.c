/* Every collective, over several teams and an active set, back to back and on both sides of each change of method. */
#include <complex.h>

#include "check.h"

enum { MOST = 20011 };
static const size_t counts[] = {0, 1, 3, 257, 1024, 1025, MOST};
static long *source, *dest;

static long value(int rank, size_t at) { return 1000003L * (rank + 1) + at; }
static long sum_below(int rank, size_t at) { return 1000003L * rank * (rank + 1) / 2 + at * rank; }

/* Nobody writes to a PE's destination before it has entered, so none of these needs a barrier first. */
static void over(shmem_team_t team, size_t count, long *from)
{
    int rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team), root = count % size;
    for (size_t at = 0; at < count * size + size; at++) from[at] = value(rank, at);
    dest[count] = -1;
    CHECK(shmem_broadcast(team, dest, from, count, root) == 0);
    for (size_t at = 0; at < count; at++) CHECK(dest[at] == value(root, at));
    shmem_sum_reduce(team, dest, from, count);
    for (size_t at = 0; at < count; at++) CHECK(dest[at] == sum_below(size, at));
    shmem_sum_exscan(team, dest, from, count);
    for (size_t at = 0; at < count; at++) CHECK(dest[at] == sum_below(rank, at));
    memcpy(dest, from, count * sizeof(long));
    shmem_sum_inscan(team, dest, dest, count);
    for (size_t at = 0; at < count; at++) CHECK(dest[at] == sum_below(rank + 1, at));
    shmem_max_reduce(team, dest, dest, count);
    for (size_t at = 0; at < count; at++) CHECK(dest[at] == sum_below(size, at));
    CHECK(dest[count] == -1);

    shmem_fcollect(team, dest, from, count);
    for (size_t at = 0; at < count * size; at++) CHECK(dest[at] == value(at / count, at % count));
    shmem_collect(team, dest, from, rank % 3 == 1 ? 0 : count + rank);
    for (size_t giver = 0, next = 0; giver < (size_t)size; giver++)
        for (size_t at = 0; giver % 3 != 1 && at < count + giver; at++) CHECK(dest[next++] == value(giver, at));
    shmem_alltoall(team, dest, from, count);
    for (size_t at = 0; at < count * size; at++) CHECK(dest[at] == value(at / count, rank * count + at % count));
    size_t few = count / 64;
    shmem_alltoalls(team, dest, from, 2, 3, few);
    for (size_t at = 0; at < few * size; at++) CHECK(dest[2 * at] == value(at / few, 3 * (rank * few + at % few)));
}

#define TYPED(name, type) \
    { \
        static type in[2], out[2]; \
        in[0] = me == 0 ? 3 : 1, in[1] = me == pes - 1 ? -1 : 1; \
        shmem_##name##_prod_reduce(SHMEM_TEAM_WORLD, out, in, 2); \
        CHECK(out[0] == 3 && out[1] == (type)-1); \
        shmem_min_reduce(SHMEM_TEAM_WORLD, out, in, 2); \
        CHECK(pes == 1 || (out[0] == 1 && out[1] == ((type)-1 < 1 ? (type)-1 : 1))); \
    }

static void other_operations(void)
{
    static double complex in, out;
    static uint8_t bits, all[3];
    RMA_TYPES(TYPED)
    in = me == 0 ? 2 * I : 1;
    shmem_prod_reduce(SHMEM_TEAM_WORLD, &out, &in, 1);
    CHECK(out == 2 * I);
    bits = me == 0 ? 7 : 4;
    shmem_and_reduce(SHMEM_TEAM_WORLD, all, &bits, 1);
    shmem_or_reduce(SHMEM_TEAM_WORLD, all + 1, &bits, 1);
    shmem_xor_reduce(SHMEM_TEAM_WORLD, all + 2, &bits, 1);
    CHECK(all[0] == (pes > 1 ? 4 : 7) && all[1] == 7 && all[2] == (pes % 2 ? 7 : 3));
}

static void over_the_even_pes(void)
{
    static long sync[SHMEM_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE], word;
    int size = (pes + 1) / 2, rank = me / 2;
    for (int at = 0; at < size; at++) source[at] = value(rank, at), dest[at] = -1;
    shmem_long_p(&word, me + 1, (rank + 1) % size * 2);
    shmem_barrier(0, 1, size, sync);
    CHECK(word == (rank + size - 1) % size * 2 + 1);
    shmem_broadcast64(dest, source, 1, size - 1, 0, 1, size, sync);
    CHECK(dest[0] == (rank == size - 1 ? -1 : value(size - 1, 0)));
    shmem_long_sum_to_all(dest, source, 1, 0, 1, size, work, sync);
    CHECK(dest[0] == sum_below(size, 0));
    shmem_collect64(dest, source, 1, 0, 1, size, sync);
    CHECK(dest[size - 1] == value(size - 1, 0));
    shmem_alltoall64(dest, source, 1, 0, 1, size, sync);
    CHECK(dest[size - 1] == value(size - 1, rank));
    shmem_sync(0, 1, size, sync);
    for (int at = 0; at < SHMEM_SYNC_SIZE; at++) CHECK(sync[at] == SHMEM_SYNC_VALUE);
}

int main(void)
{
    begin();
    size_t room = (MOST + pes) * pes * sizeof(long);
    source = shmem_malloc(room), dest = shmem_malloc(room);
    shmem_team_t teams[3] = {SHMEM_TEAM_WORLD, SHMEM_TEAM_SHARED};
    shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes - pes / 3, NULL, 0, teams + 2);
    for (size_t k = 0; k < 3 * COUNT(counts); k++)
        if (teams[k % 3] != SHMEM_TEAM_INVALID) over(teams[k % 3], counts[k / 3], source);
    over(SHMEM_TEAM_WORLD, MOST, malloc(room));
    other_operations();
    if (me % 2 == 0) over_the_even_pes();
    CHECK(shmem_sync(SHMEM_TEAM_WORLD) == 0 && shmem_team_sync(SHMEM_TEAM_INVALID) != 0);
    shmem_finalize();
}
