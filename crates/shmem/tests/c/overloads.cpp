// The headers as C++, under their old names.
extern "C" {
#include <mpp/shmem.h>
}
#include <mpp/pshmem.h>
#include <mpp/shmemx.h>

static long word;
static double number, total;

int main()
{
    shmem_init();
    int pes = shmem_n_pes(), right = (shmem_my_pe() + 1) % pes;
    shmem_p(&number, 0.5, right);
    shmem_fence();
    shmem_atomic_add(SHMEM_CTX_DEFAULT, &word, 2, right);
    shmem_wait_until(&word, _SHMEM_CMP_EQ, 2);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &total, &number, 1);
    shmem_sync(SHMEM_TEAM_WORLD);
    pshmem_finalize();
    return total != 0.5 * pes;
}
