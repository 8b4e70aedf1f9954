/* What the kernel and memory allow with no engine in the way: scattered blocks, no headers, no checks.
 * floor MODE BLOCK_BYTES THREADS [ADDRESS [CONGESTION_CONTROL]]
 * Modes: memcpy, cma and bounce alone; writev or splice against sink; ping against pong. It prints GB/s or microseconds. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define POOL (256L << 20)
#define STEP (1L << 20)
#define SECONDS 0.6
#define MUST(ok) ((ok) ? (void)0 : (perror(#ok), exit(1)))
#define MODE(name) (!strcmp(mode, name))

static char *mode, *address, *congestion, *mine, *theirs;
static long block;
static pid_t child;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static char *pool(void) {
    char *memory = mmap(0, POOL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, POOL, MADV_HUGEPAGE);
    return memset(memory, 1, POOL);
}

static int scatter(struct iovec *v, char *base, unsigned *seed) {
    for (int i = 0; i < STEP / block; i++)
        v[i] = (struct iovec){base + rand_r(seed) % (POOL / block) * block, block};
    return STEP / block;
}

static int connection(int index, int listening) {
    struct sockaddr_in at = {AF_INET, htons(7000 + index), {inet_addr(address)}};
    int one = 1, fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &one, sizeof one);
    if (congestion) MUST(!setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, congestion, strlen(congestion)));
    if (listening) {
        MUST(!bind(fd, (void *)&at, sizeof at) && !listen(fd, 1));
        fd = accept(fd, 0, 0);
    } else
        for (int tries = 0; connect(fd, (void *)&at, sizeof at); tries++, usleep(50000)) MUST(tries < 200);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
    return fd;
}

/* Moves all of v over the socket; returns 0 when the other end has gone. */
static int stream(int fd, int *tube, struct iovec *v, int n) {
    while (n) {
        long moved = MODE("sink") ? readv(fd, v, n) : MODE("writev") ? writev(fd, v, n) : vmsplice(tube[1], v, n, SPLICE_F_NONBLOCK);
        if (moved <= 0) return 0;
        for (long left = MODE("splice") ? moved : 0, sent; left; left -= sent)
            MUST((sent = splice(tube[0], 0, fd, 0, left, 0)) > 0);
        for (; n && moved >= (long)v->iov_len; v++, n--) moved -= v->iov_len;
        if (n) *v = (struct iovec){(char *)v->iov_base + moved, v->iov_len - moved};
    }
    return 1;
}

static void *work(void *index) {
    unsigned seed = (long)index;
    struct iovec local[1024], remote[1024];
    int tube[2], fd = address ? connection((long)index, MODE("sink")) : -1;
    MUST(!pipe(tube));
    fcntl(tube[1], F_SETPIPE_SZ, STEP);
    long steps = 0;
    for (double end = now() + SECONDS; MODE("sink") || now() < end; steps++) {
        int n = scatter(local, mine, &seed);
        if (address) {
            if (!stream(fd, tube, local, n)) break;
            continue;
        }
        scatter(remote, theirs, &seed);
        if (MODE("cma")) MUST(process_vm_readv(child, local, n, remote, n, 0) == STEP);
        else for (int i = 0; i < n; i++) memcpy(local[i].iov_base, remote[i].iov_base, block);
    }
    return (void *)steps;
}

static int round_trips(void) {
    int fd = connection(0, MODE("pong"));
    long word = 0, trips = 0, got;
    for (double end = now() + SECONDS; MODE("pong") || now() < end; trips++) {
        if (MODE("ping")) MUST(write(fd, &word, 8) == 8);
        while ((got = recv(fd, &word, 8, MSG_DONTWAIT)) < 0) {}
        if (!got) return 0;
        if (MODE("pong")) MUST(write(fd, &word, 8) == 8);
    }
    return printf("%.2f\n", SECONDS / trips * 1e6) < 0;
}

/* A round trip between two cores, with a cache line for each way. */
static _Alignas(128) _Atomic long asked, answered;

static void *echo(void *unused) {
    for (;;)
        if (answered != asked) answered = asked;
    return unused;
}

static int bounces(void) {
    pthread_t other;
    MUST(!pthread_create(&other, 0, echo, 0));
    long trips = 0;
    for (double end = now() + SECONDS; trips % 64 || now() < end;)
        for (asked = ++trips; answered != trips;) {}
    return printf("%.2f\n", SECONDS / trips * 1e6) < 0;
}

int main(int argc, char **argv) {
    MUST(argc >= 4);
    mode = argv[1], block = atol(argv[2]), address = argv[4], congestion = argc > 5 ? argv[5] : 0;
    if (MODE("ping") || MODE("pong")) return round_trips();
    if (MODE("bounce")) return bounces();
    long threads = atol(argv[3]), steps = 0;
    if (!address) theirs = pool();
    if (MODE("cma") && !(child = fork())) return alarm(30), pause();
    mine = pool();
    pthread_t ids[threads];
    for (long i = 0; i < threads; i++) pthread_create(&ids[i], 0, work, (void *)i);
    for (long i = 0; i < threads; i++) {
        void *done;
        pthread_join(ids[i], &done);
        steps += (long)done;
    }
    if (child) kill(child, SIGKILL);
    return printf("%.2f\n", steps * STEP / SECONDS / 1e9) < 0;
}
