/* PE 0 streams blocks to the last PE, each with a signal that says it has landed. It prints the bandwidth.
 *
 *     oshcc -O2 pipeline.c -o pipeline && oshrun -np 2 ./pipeline [blocks of 16 MiB]
 */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WORDS = 2 << 20, BUFFERS = 2 };

static uint64_t landed[BUFFERS], consumed;

static double seconds(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    shmem_init();
    int me = shmem_my_pe(), last = shmem_n_pes() - 1;
    uint64_t blocks = argc > 1 ? strtoul(argv[1], NULL, 10) : 64;
    uint64_t *buffers = shmem_malloc(BUFFERS * WORDS * sizeof(uint64_t));
    if (!buffers) shmem_global_exit(2);

    double start = seconds();
    for (uint64_t block = 1; block <= blocks; block++) {
        uint64_t *words = buffers + block % BUFFERS * WORDS, *signal = &landed[block % BUFFERS];
        if (me == 0) {
            if (block > BUFFERS) shmem_signal_wait_until(&consumed, SHMEM_CMP_GE, block - BUFFERS);
            for (uint64_t at = 0; at < WORDS; at++) words[at] = block + at;
            shmem_put_signal_nbi(words, words, WORDS, signal, block, SHMEM_SIGNAL_SET, last);
        }
        if (me == last) {
            shmem_signal_wait_until(signal, SHMEM_CMP_EQ, block);
            for (uint64_t at = 0; at < WORDS; at++)
                if (words[at] != block + at) shmem_global_exit(1);
            shmem_signal_add(&consumed, 1, 0);
        }
    }
    shmem_barrier_all();
    if (me == 0) printf("%.0f MB/s\n", blocks * WORDS * sizeof(uint64_t) / (seconds() - start) / 1e6);

    shmem_free(buffers);
    shmem_finalize();
}
