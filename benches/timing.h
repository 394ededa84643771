/* Paired timing: contenders run in turn, and the median of each one's rounds counts. */
#ifndef RESCIND_TIMING_H
#define RESCIND_TIMING_H

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* With RESCIND_BENCH_SMOKE set, a benchmark checks its answers at small sizes; its times mean
 * nothing. */
static inline int smoke_run(void) { return getenv("RESCIND_BENCH_SMOKE") != NULL; }

/* RESCIND_BENCH_SCALE multiplies each benchmark's largest size. */
static inline size_t scaled(size_t size) {
    const char *scale = getenv("RESCIND_BENCH_SCALE");
    return scale ? size * strtoul(scale, NULL, 10) : size;
}

static inline double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline int compare_seconds(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts `rounds`. */
static inline double median(double *rounds, size_t count) {
    qsort(rounds, count, sizeof *rounds, compare_seconds);
    return rounds[count / 2];
}

static inline double faster(double a, double b) { return a < b ? a : b; }

static inline void print_duration(double seconds) {
    if (seconds < 1e-6) printf(" %9.1f ns", seconds * 1e9);
    else if (seconds < 1e-3) printf(" %9.2f us", seconds * 1e6);
    else if (seconds < 1) printf(" %9.2f ms", seconds * 1e3);
    else printf(" %9.2f s ", seconds);
}

static inline void report_heading(const char *title) {
    printf("\n%-64s %12s %12s %10s\n", title, "baseline", "rescind", "speed-up");
}

/* One row. `target` is the least speed-up wanted, or 0 where none is set. */
static inline void report(const char *work, double baseline, double rescind, double target) {
    printf("%-64s", work);
    print_duration(baseline);
    print_duration(rescind);
    printf(" %9.2fx", baseline / rescind);
    if (target > 0) printf("  target %gx%s", target, baseline / rescind < target ? " MISSED" : "");
    printf("\n");
    fflush(stdout);
}

#endif
