// A stand-in for libcuda.so.1 with two GPUs, for machines that have none.
//
// It is strict where a real driver would only misbehave now and then. The CPU cannot touch a device pointer. A queued
// copy happens only when its stream is waited for. A call without a context, a copy that strays, or a batch whose
// copies depend on each other aborts the process. With -DOLD_DRIVER it has no batched copy.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ECC_UNCORRECTABLE = 214 };
enum { GPUS = 2, MOST_ALLOCATIONS = 4096, NON_BLOCKING = 1, IN_STREAM_ORDER = 1 };

typedef struct { char *device, *shadow; size_t len; int gpu, file; } Allocation;
typedef struct { char *to; const char *from; size_t len; int value; } Copy;
typedef struct { Copy *queued; size_t count; long context; } Stream;
typedef union { char bytes[64]; struct { int process, file, gpu; ino_t inode; }; } Handle;

// For tests to read and set.
atomic_long stand_in_copy_calls, stand_in_imported_bytes, stand_in_pageable_bytes, stand_in_imports, stand_in_broken;
atomic_long stand_in_made_synchronous, stand_in_no_pinning, stand_in_no_exports, stand_in_no_imports;

static pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;
static Allocation allocations[MOST_ALLOCATIONS];
static int used, initialised;
static char *pinned;
static size_t pinned_len;
static _Thread_local long contexts[8];
static _Thread_local int depth, capture_mode;

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "CUDA stand-in: %s needs %s\n", __func__, #condition), abort()

static Allocation *around(const char *address) {
    for (Allocation *it = allocations; it < allocations + used; it++)
        if (it->device <= address && address < it->device + it->len) return it;
    return NULL;
}

// Where the CPU finds a range. An imported allocation has no file.
static char *resolve(const char *address, size_t len) {
    Allocation *it = around(address);
    if (!it) {
        if (address < pinned || address + len > pinned + pinned_len) stand_in_pageable_bytes += len;
        return (char *)address;
    }
    REQUIRE(address + len <= it->device + it->len);
    if (it->file < 0) stand_in_imported_bytes += len;
    return it->shadow + (address - it->device);
}

static void carry_out(const Copy *copies, size_t count) {
    pthread_rwlock_rdlock(&table);
    for (const Copy *it = copies; it < copies + count; it++)
        if (it->from) memmove(resolve(it->to, it->len), resolve(it->from, it->len), it->len);
        else memset(resolve(it->to, it->len), it->value, it->len);
    pthread_rwlock_unlock(&table);
}

static int map(char **device, int file, size_t len, int gpu, int keeps_file) {
    Allocation new = {mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                      mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), len, gpu, keeps_file ? file : -1};
    REQUIRE(new.device != MAP_FAILED && new.shadow != MAP_FAILED);
    // A huge allocation stays sparse.
    if (keeps_file) memset(new.shadow, 0xdd, len >> 32 ? 4096 : len);
    else close(file);
    pthread_rwlock_wrlock(&table);
    REQUIRE(used < MOST_ALLOCATIONS);
    allocations[used++] = new;
    pthread_rwlock_unlock(&table);
    *device = new.device;
    return SUCCESS;
}

static int unmap(char *device, int has_file) {
    pthread_rwlock_wrlock(&table);
    Allocation *it = around(device);
    REQUIRE(depth > 0 && it && it->device == device && (it->file >= 0) == has_file);
    munmap(it->device, it->len);
    munmap(it->shadow, it->len);
    if (has_file) close(it->file);
    *it = allocations[--used];
    pthread_rwlock_unlock(&table);
    return SUCCESS;
}

static Allocation describe(const char *address) {
    pthread_rwlock_rdlock(&table);
    Allocation *found = around(address), copy = found ? *found : (Allocation){0};
    pthread_rwlock_unlock(&table);
    return copy;
}

static Copy *queue(Stream *stream, size_t count) {
    REQUIRE(stream && depth > 0 && contexts[depth - 1] == stream->context);
    stand_in_copy_calls++;
    stream->queued = realloc(stream->queued, (stream->count += count) * sizeof(Copy));
    return stream->queued + stream->count - count;
}

int cuDriverGetVersion(int *version) { return *version = 12080, SUCCESS; }
int cuInit(unsigned flags) { return initialised = 1, flags ? INVALID_VALUE : SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, index < GPUS ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetPCIBusId(char *text, int len, int gpu) { return snprintf(text, len, "FFFF:%02X:00.0", gpu), SUCCESS; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, SUCCESS; }
int cuMemFree_v2(char *device) { return unmap(device, 1); }
int cuIpcCloseMemHandle(char *device) { return (void)stand_in_imports--, unmap(device, 0); }
int cuCtxGetCurrent(long *context) { return *context = depth ? contexts[depth - 1] : 0, SUCCESS; }

int cuDeviceGetCount(int *count) {
    REQUIRE(initialised);
    return *count = GPUS, SUCCESS;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuCtxPushCurrent_v2(long context) {
    REQUIRE(depth < 8 && context >= 1 && context <= GPUS);
    return contexts[depth++] = context, SUCCESS;
}

int cuCtxPopCurrent_v2(long *context) {
    REQUIRE(depth > 0);
    return *context = contexts[--depth], SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, SUCCESS;
}

int cuMemAlloc_v2(char **device, size_t len) {
    REQUIRE(depth > 0 && len > 0);
    if (len > (size_t)8 << 30) return OUT_OF_MEMORY;
    int file = memfd_create("gpu", MFD_CLOEXEC);
    REQUIRE(ftruncate(file, len) == 0);
    return map(device, file, len, contexts[depth - 1] - 1, 1);
}

int cuMemHostAlloc(char **host, size_t len, unsigned flags) {
    REQUIRE(depth > 0 && flags == 1 && !pinned);
    if (stand_in_no_pinning) return OUT_OF_MEMORY;
    *host = pinned = mmap(NULL, pinned_len = len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, const int *asked, void **answers, const char *address) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, ON_DEVICE = 2 };
    REQUIRE(initialised);
    Allocation it = describe(address);
    for (unsigned at = 0; at < count; at++)
        if (asked[at] == MEMORY_TYPE) *(unsigned *)answers[at] = it.len ? ON_DEVICE : 0;
        else if (asked[at] == DEVICE_ORDINAL) *(int *)answers[at] = it.gpu;
        else return INVALID_VALUE;
    return SUCCESS;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, const char *address) {
    enum { SYNC_MEMOPS = 6 };
    REQUIRE(depth > 0 && attribute == SYNC_MEMOPS && *value == 1 && describe(address).len);
    return (void)stand_in_made_synchronous++, SUCCESS;
}

int cuMemGetAddressRange_v2(char **base, size_t *len, const char *address) {
    REQUIRE(depth > 0);
    Allocation it = describe(address);
    return *base = it.device, *len = it.len, it.len ? SUCCESS : INVALID_VALUE;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    REQUIRE(depth > 0 && flags == NON_BLOCKING);
    *stream = calloc(1, sizeof(Stream));
    return (*stream)->context = contexts[depth - 1], SUCCESS;
}

int cuStreamSynchronize(Stream *stream) {
    REQUIRE(stream && depth > 0 && capture_mode != 0);
    int broken = stand_in_broken;
    if (!broken) carry_out(stream->queued, stream->count);
    return stream->count = 0, broken ? ECC_UNCORRECTABLE : SUCCESS;
}

int cuCtxSynchronize(void) { return SUCCESS; }
int cuMemcpy(char *to, const char *from, size_t len) { return carry_out(&(Copy){to, from, len, 0}, 1), SUCCESS; }

int cuMemcpyAsync(char *to, const char *from, size_t len, Stream *stream) {
    return *queue(stream, 1) = (Copy){to, from, len, 0}, SUCCESS;
}

int cuMemsetD8Async(char *to, unsigned char value, size_t len, Stream *stream) {
    return *queue(stream, 1) = (Copy){to, NULL, len, value}, SUCCESS;
}

#ifndef OLD_DRIVER
static int apart(const char *one, size_t len, const char *other, size_t other_len) {
    return one + len <= other || other + other_len <= one;
}

int cuMemcpyBatchAsync(char **to, char **from, size_t *lens, size_t count, int *attributes, size_t *firsts,
                       size_t attribute_count, size_t *failed, Stream *stream) {
    REQUIRE(attribute_count == 1 && count >= 1 && firsts[0] == 0 && attributes[0] == IN_STREAM_ORDER && failed);
    // Only near neighbours, since all pairs would take too long.
    for (size_t a = 0; a < count; a++)
        for (size_t b = a < 4 ? 0 : a - 4; b < count && b <= a + 4; b++)
            REQUIRE(apart(to[a], lens[a], from[b], lens[b]) && (a == b || apart(to[a], lens[a], to[b], lens[b])));
    Copy *copies = queue(stream, count);
    // Backwards, since a batch promises no order.
    for (size_t at = 0; at < count; at++) copies[count - 1 - at] = (Copy){to[at], from[at], lens[at], 0};
    return SUCCESS;
}
#endif

int cuIpcGetMemHandle(Handle *handle, const char *device) {
    Allocation it = describe(device);
    struct stat file;
    REQUIRE(depth > 0 && it.device == device && fstat(it.file, &file) == 0);
    if (stand_in_no_exports) return INVALID_VALUE;
    *handle = (Handle){.process = getpid(), .file = it.file, .gpu = it.gpu, .inode = file.st_ino};
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(char **device, Handle handle, unsigned flags) {
    REQUIRE(depth > 0 && flags == 1);
    if (handle.process == getpid() || stand_in_no_imports) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    struct stat status;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file >= 0 && fstat(file, &status) == 0 && status.st_ino == handle.inode)
        return (void)stand_in_imports++, map(device, file, status.st_size, handle.gpu, 0);
    if (file >= 0) close(file);
    return INVALID_VALUE;
}
