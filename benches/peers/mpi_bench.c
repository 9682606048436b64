/* Times MPI collectives; README.md has the method. Started by `run`.
 * Usage: mpi_bench OP[,OP...] BYTES[,BYTES...] [--touch] */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "touch.h"

#define WORLD MPI_COMM_WORLD
#define F32 MPI_FLOAT
#define BATCH_S 0.005 /* target length of one batch */
#define POINT_S 0.15  /* target length of all batches of one figure */
enum { MIN_BATCHES = 5, MAX_BATCHES = 31, OVERLAP_BYTES = 16 << 20, OVERLAP_ROUNDS = 15 };

enum op { ALL_REDUCE, IN_PLACE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BARRIER, SENDRECV, OPS };
static const char *const NAMES[OPS] = {"all_reduce",     "all_reduce_in_place", "broadcast", "all_gather",
                                       "reduce_scatter", "all_to_all",          "barrier",   "sendrecv"};

static int rank, ranks;
static int count, chunk; /* elements in the full buffer, and in one rank's share of it */
static float *in, *out;
static int touch;
static float period[PERIOD]; /* the start of this rank's input */

static void die(const char *why, const char *what) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, why, what);
    MPI_Abort(WORLD, 1);
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static double slowest(double t) {
    MPI_Allreduce(MPI_IN_PLACE, &t, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return t;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *t, int n) {
    qsort(t, n, sizeof *t, ascending);
    return t[n / 2];
}

static int clamp(double x, int low, int high) { return x < low ? low : x > high ? high : (int)x; }

/* Element i of rank r's input: small integers, so that sums are exact. */
static float value(int r, int i) { return (r + 1) * (i % PERIOD + 1); }

static void allocate(size_t bytes) {
    free(in), free(out);
    if (posix_memalign((void **)&in, 4096, bytes + 4) || posix_memalign((void **)&out, 4096, bytes + 4))
        die("out of memory", "buffers");
    for (size_t i = 0; i < bytes / 4; i++) in[i] = value(rank, i);
}

/* MPI_Xxx(...), or MPI_Ixxx(...) then MPI_Wait. */
#define CALL(blocking, immediate, ...)                                                             \
    (nonblocking ? (immediate(__VA_ARGS__, &request), MPI_Wait(&request, MPI_STATUS_IGNORE))       \
                 : blocking(__VA_ARGS__))
#define RECV(...) MPI_Recv(__VA_ARGS__, MPI_STATUS_IGNORE)

static void call(enum op op, int nonblocking, int root) {
    MPI_Request request;
    switch (op) {
    case ALL_REDUCE: CALL(MPI_Allreduce, MPI_Iallreduce, in, out, count, F32, MPI_SUM, WORLD); break;
    case IN_PLACE: CALL(MPI_Allreduce, MPI_Iallreduce, MPI_IN_PLACE, out, count, F32, MPI_MAX, WORLD); break;
    case BROADCAST: CALL(MPI_Bcast, MPI_Ibcast, rank == root ? in : out, count, F32, root, WORLD); break;
    case ALL_GATHER: CALL(MPI_Allgather, MPI_Iallgather, in, chunk, F32, out, chunk, F32, WORLD); break;
    case REDUCE_SCATTER:
        CALL(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, in, out, chunk, F32, MPI_SUM, WORLD);
        break;
    case ALL_TO_ALL: CALL(MPI_Alltoall, MPI_Ialltoall, in, chunk, F32, out, chunk, F32, WORLD); break;
    case BARRIER: CALL(MPI_Barrier, MPI_Ibarrier, WORLD); break;
    default: /* ping-pong between ranks 0 and 1 */
        if (rank == 0) CALL(MPI_Send, MPI_Isend, in, count, F32, 1, 0, WORLD);
        if (rank <= 1) CALL(RECV, MPI_Irecv, out, count, F32, 1 - rank, 0, WORLD);
        if (rank == 1) CALL(MPI_Send, MPI_Isend, in, count, F32, 0, 0, WORLD);
    }
}

/* Rewrites what this rank gives to the call, makes it, and reads what the rank got. */
static void touch_and_call(enum op op, int nonblocking, int root) {
    int takes_part = op != BARRIER && (op != SENDRECV || rank <= 1);
    int gives = op == BROADCAST ? rank == root : takes_part;
    int gets = op == BROADCAST ? rank != root : takes_part;
    if (gives) rewrite(op == IN_PLACE ? out : in, op == ALL_GATHER ? chunk : count, period);
    call(op, nonblocking, root);
    if (gets) checksum(out, op == REDUCE_SCATTER ? chunk : count);
}

/* Checks `out` after a whole number of root rotations. */
static void verify(enum op op) {
    int total = ranks * (ranks + 1) / 2, last_root = ranks - 1 - (rank == ranks - 1);
    int n = op == REDUCE_SCATTER ? chunk : op == SENDRECV && rank > 1 ? 0 : count;
    for (int i = 0; i < n; i++) {
        float want = op == ALL_REDUCE       ? total * value(0, i)
                     : op == IN_PLACE       ? value(ranks - 1, i)
                     : op == BROADCAST      ? value(last_root, i)
                     : op == ALL_GATHER     ? value(i / chunk, i % chunk)
                     : op == REDUCE_SCATTER ? total * value(0, rank * chunk + i)
                     : op == ALL_TO_ALL     ? value(i / chunk, rank * chunk + i % chunk)
                                            : value(1 - rank, i);
        if (out[i] != want) die("wrong result", NAMES[op]);
    }
}

/* The slowest rank's seconds per call. */
static double batch(enum op op, int nonblocking, int calls) {
    MPI_Barrier(WORLD);
    double start = now();
    if (touch)
        for (int i = 0, root = 0; i < calls; i++, root = root + 1 < ranks ? root + 1 : 0)
            touch_and_call(op, nonblocking, root);
    else
        for (int i = 0, root = 0; i < calls; i++, root = root + 1 < ranks ? root + 1 : 0)
            call(op, nonblocking, root);
    return slowest((now() - start) / calls);
}

static void measure(enum op op, int nonblocking, size_t bytes) {
    count = bytes / 4, chunk = count / ranks;
    if (op == ALL_GATHER || op == REDUCE_SCATTER || op == ALL_TO_ALL) count = chunk * ranks;
    if (count == 0 && op != BARRIER) return;
    if (op == IN_PLACE) memcpy(out, in, bytes);
    else memset(out, 0, bytes);

    int calls = op == BROADCAST ? ranks : 1;
    batch(op, nonblocking, calls); /* connections, page faults */
    double each, t[MAX_BATCHES];
    while ((each = batch(op, nonblocking, calls)) * calls < BATCH_S) calls *= 2;
    int batches = clamp(POINT_S / (each * calls), MIN_BATCHES, MAX_BATCHES);
    for (int b = 0; b < batches; b++) t[b] = batch(op, nonblocking, calls);
    verify(op);
    if (rank == 0)
        printf("{\"op\":\"%s\",\"bytes\":%zu,\"mode\":\"%s\",\"median_us\":%.3f}\n", NAMES[op],
               (size_t)count * 4, nonblocking ? "nonblocking" : "blocking",
               median(t, batches) * (op == SENDRECV ? 0.5e6 : 1e6));
}

static void nap(long ns) { nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL); }

static void arithmetic(long steps) {
    static volatile double sink = 1;
    double x = sink;
    while (steps--) x = x * 0.999 + 0.5;
    sink = x;
}

/* Median seconds of a 16 MiB all-reduce alone, of computing alone, and of start, compute, wait.
 * The three take turns, so that drift in the machine's speed hits them alike. */
static void rounds(int n, void (*compute)(long), long amount, double *comm, double *alone, double *both) {
    double t[3][OVERLAP_ROUNDS];
    for (int i = 0; i < 3 * n; i++) {
        int kind = i % 3;
        MPI_Request request;
        MPI_Barrier(WORLD);
        double start = now();
        if (kind != 1) MPI_Iallreduce(in, out, count, F32, MPI_SUM, WORLD, &request);
        if (kind != 0) compute(amount);
        if (kind != 1) MPI_Wait(&request, MPI_STATUS_IGNORE);
        t[kind][i / 3] = slowest(now() - start);
    }
    *comm = median(t[0], n), *alone = median(t[1], n), *both = median(t[2], n);
}

static void overlap(const char *mode, void (*compute)(long)) {
    allocate(OVERLAP_BYTES);
    count = OVERLAP_BYTES / 4;
    double comm, alone, both, amount = 2e6;
    for (int i = 0; i < 2; i++) { /* warm up, and make computing last as long as the all-reduce */
        rounds(3, compute, amount, &comm, &alone, &both);
        amount *= comm / alone;
    }
    rounds(OVERLAP_ROUNDS, compute, amount, &comm, &alone, &both);
    verify(ALL_REDUCE);
    if (rank == 0)
        printf("{\"op\":\"overlap\",\"bytes\":%d,\"mode\":\"%s\",\"median_us\":%.1f,"
               "\"comm_us\":%.1f,\"compute_us\":%.1f}\n",
               OVERLAP_BYTES, mode, both * 1e6, comm * 1e6, alone * 1e6);
}

static void sweep(enum op op, const char *sizes) {
    for (char *next; *sizes; sizes = next + (*next != 0)) {
        size_t bytes = strtoull(sizes, &next, 10);
        allocate(bytes);
        measure(op, 0, bytes);
        measure(op, 1, bytes);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    setvbuf(stdout, NULL, _IOLBF, 0);
    touch = argc == 4 && !strcmp(argv[3], "--touch");
    if (argc != 3 + touch || ranks < 2) die("usage", "mpi_bench OPS SIZES [--touch], on two ranks or more");
    for (int i = 0; i < PERIOD; i++) period[i] = value(rank, i);
    for (char *rest, *name = strtok_r(argv[1], ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        enum op op = 0;
        while (op < OPS && strcmp(name, NAMES[op])) op++;
        if (op < OPS) sweep(op, op == BARRIER ? "0" : argv[2]);
        else if (!strcmp(name, "overlap")) overlap("sleep", nap), overlap("cpu", arithmetic);
        else die("unknown op", name);
    }
    return MPI_Finalize();
}
