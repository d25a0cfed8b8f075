/* A libcuda.so.1 whose memory is the host's, and whose kernels compute nothing but may take time or fail. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { NOT_READY = 600, LAUNCH_FAILED = 719, MAJOR = 75, MINOR = 76 };

/* Tests set these. No launch ends while the gate is closed, and all later work fails after a fault. */
volatile int gate_is_closed, has_fault;
volatile int64_t launch_nanoseconds, launch_count;

/* A stream or an event: when its work ends. */
typedef struct { volatile int64_t end; } Moment;
static Moment thread_stream;
static int64_t closed_at;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
static Moment *of(void *stream) { return (uintptr_t)stream < 16 ? &thread_stream : stream; }
void close_gate(void) { closed_at = now(); gate_is_closed = 1; }

static int query(void *handle) {
    int64_t end = of(handle)->end;
    if (now() < end || (gate_is_closed && end >= closed_at)) return NOT_READY;
    return has_fault ? LAUNCH_FAILED : 0;
}
static int synchronize(void *handle) {
    int status;
    while ((status = query(handle)) == NOT_READY) nanosleep(&(struct timespec){0, 20000}, 0);
    return status;
}
static int launch(void *function, int x, int y, int z, int a, int b, int c, int shared, void *stream) {
    Moment *moment = of(stream);
    moment->end = (moment->end > now() ? moment->end : now()) + launch_nanoseconds;
    launch_count++;
    return 0;
}
static int record(Moment *event, void *stream) { event->end = of(stream)->end; return 0; }
static int create(void **handle) { *handle = calloc(1, sizeof(Moment)); return 0; }
static int allocate(void **address, size_t size) { return (*address = calloc(1, size)) ? 0 : 2; }
static int release(void *address) { free(address); return 0; }
static int copy(void *target, void *source, size_t size) { memcpy(target, source, size); return 0; }
static int one(int *number) { *number = 1; return 0; }
static int version(int *number) { *number = 13000; return 0; }
static int name(char *text) { strcpy(text, "Idle"); return 0; }
static int attribute(int *value, int which) { *value = which == MAJOR ? 8 : 0; return 0; }
static int total(size_t *bytes) { *bytes = 1ULL << 33; return 0; }
static int room(size_t *free, size_t *all) { return total(free) | total(all); }
static int meaning(int status, const char **text) { *text = "the launch failed"; return 0; }
static int nothing(void) { return 0; }
int cuGetProcAddress_v2(const char *symbol, void **function, int cuda, uint64_t flags, int *found);

static const struct { const char *name; void *function; } calls[] = {
    {"cuDeviceGetAttribute", attribute}, {"cuDeviceGetCount", one}, {"cuDeviceGetName", name},
    {"cuDevicePrimaryCtxRetain", create}, {"cuDeviceTotalMem", total}, {"cuDriverGetVersion", version},
    {"cuEventCreate", create}, {"cuEventQuery", query}, {"cuEventRecord", record},
    {"cuEventSynchronize", synchronize}, {"cuGetErrorString", meaning},
    {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuLaunchKernel", launch}, {"cuMemAlloc", allocate},
    {"cuMemFree", release}, {"cuMemGetInfo", room}, {"cuMemHostAlloc", allocate},
    {"cuMemcpyDtoDAsync", copy}, {"cuMemcpyDtoHAsync", copy}, {"cuMemcpyHtoDAsync", copy},
    {"cuStreamCreate", create}, {"cuStreamQuery", query}, {"cuStreamSynchronize", synchronize},
};

int cuGetProcAddress_v2(const char *symbol, void **function, int cuda, uint64_t flags, int *found) {
    *function = nothing;
    for (size_t number = 0; number < sizeof calls / sizeof *calls; number++)
        if (!strcmp(calls[number].name, symbol)) *function = calls[number].function;
    if (found) *found = 0;
    return 0;
}
