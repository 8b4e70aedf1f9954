/* Each PE greets the next.
 *
 *     oshcc hello.c -o hello && oshrun -np 4 ./hello
 */
#include <shmem.h>
#include <stdio.h>

static int greeted_by; /* Global variables are symmetric: every PE has one, and can name everyone's. */

int main(void)
{
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();

    shmem_p(&greeted_by, me, (me + 1) % pes);
    shmem_barrier_all();
    printf("PE %d of %d was greeted by PE %d\n", me, pes, greeted_by);

    shmem_finalize();
}
