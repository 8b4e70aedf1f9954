/* A histogram whose bins are spread over all PEs, and counted with atomics. It prints the rate of updates.
 *
 *     oshcc -O2 histogram.c -o histogram && oshrun -np 4 ./histogram [updates by each PE]
 */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BINS_PER_PE = 1 << 16 };

static long counted, total;

static double seconds(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();
    long updates = argc > 1 ? atol(argv[1]) : 1000000;
    long *bins = shmem_calloc(BINS_PER_PE, sizeof(long));
    if (!bins) shmem_global_exit(2);

    srand(me + 1);
    double start = seconds();
    for (long k = 0; k < updates; k++) {
        int bin = rand();
        /* It fetches nothing, so it need not wait: updates for another machine travel many to a message. */
        shmem_atomic_inc(&bins[bin / pes % BINS_PER_PE], bin % pes);
    }
    shmem_barrier_all();
    double elapsed = seconds() - start;

    for (int bin = 0; bin < BINS_PER_PE; bin++) counted += bins[bin];
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &total, &counted, 1);
    if (me == 0) printf("%ld of %ld updates counted, %.1f million a second\n", total, updates * pes, total / elapsed / 1e6);

    shmem_free(bins);
    shmem_finalize();
    return total != updates * pes;
}
