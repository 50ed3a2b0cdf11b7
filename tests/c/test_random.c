/* Compares seeded random calls, or one described on the command line, with the oracle. See `usage`. */
#include <inttypes.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "support/check.h"
#include "support/device.h"
#include "support/draw.h"
#include "support/trial.h"

static const char usage[] =
    "usage: test_random [key=value ...]\n"
    "\n"
    "Draws `count` cases that the engine or kernel family serves, for at most `seconds`. Keys of a case\n"
    "hold in every draw. `scale` is the percentage of the usual amount of arithmetic. With\n"
    "`telling=1`, cases whose results are mostly zero are run but not counted. `siblings` more cases follow\n"
    "each draw, with the same layer on other sizes and data.\n"
    "    test_random engine=cpu isa=avx2 layer=dense pass=weight count=500 seed=7\n"
    "With `size`, runs that one case.\n"
    "    test_random kernel=reference type=bf16 n=2 c=64 k=32 size=9x16 taps=3 pad=1 layout=last "
    "dy.scale=channel\n"
    "\n"
    "Keys of the run, then of a case (tests/c/support/case.h explains them):\n"
    "  kernel=FAMILY\n"
    "  isa=portable|avx2|avx512\n";

enum { LINE_BYTES = 2048, MOST_FAMILIES = 32, MOST_DECLINED_IN_A_ROW = 3000, ENOUGH_TO_JUDGE_DATA = 100 };

typedef struct options {
    int64_t device, engine, count, seconds, failures, verbose, telling, siblings;
    draw_options draw;
    const char *kernel, *isa;
} options;

static const options default_options = {.count = 100, .failures = 1, .draw.scale = 100};

static const setting option_settings[] = {
    {"device", offsetof(options, device), SETTING_NAME, "cpu|cuda"},
    {"engine", offsetof(options, engine), SETTING_NAME, "any|reference|cpu|cuda|cudnn"},
    {"count", offsetof(options, count)},
    {"seconds", offsetof(options, seconds)},
    {"failures", offsetof(options, failures)}, /* to stop at */
    {"verbose", offsetof(options, verbose)},
    {"telling", offsetof(options, telling)},
    {"siblings", offsetof(options, siblings)},
    {"layer", offsetof(options, draw.layer), SETTING_NAME,
     "any|dense|thin|grouped|depthwise|aligned|planes|head"},
    {"plain", offsetof(options, draw.plain)},
    {"scale", offsetof(options, draw.scale)},
    {NULL},
};

/* ---- Reports ---- */

typedef struct tally {
    int64_t served, declined, failed, mostly_zero;
    struct {
        char name[KERNEL_NAME_BYTES];
        int64_t served;
    } families[MOST_FAMILIES];
} tally;

/* The command that repeats the current case, ready for a signal handler to print. */
static char replay[LINE_BYTES];

static struct sigaction earlier_actions[NSIG];

static void report_crash(int signal) {
    if (write(STDOUT_FILENO, replay, strlen(replay)) < 0)
        _exit(EXIT_FAILURE);
    sigaction(signal, &earlier_actions[signal], NULL); /* which gets the signal when it recurs */
}

static void catch_crashes(void) {
    const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = report_crash}, &earlier_actions[signals[i]]);
}

static void prepare_replay(const char *program, const options *o, const test_case *t) {
    FILE *line = fmemopen(replay, sizeof replay, "w");
    CHECK(line);
    fprintf(line, "replay: %s", program);
    options where = default_options;
    where.device = o->device;
    where.engine = o->engine;
    settings_write(line, option_settings, &where, &default_options, 1);
    if (o->kernel)
        fprintf(line, " kernel=%s", o->kernel);
    if (o->isa)
        fprintf(line, " isa=%s", o->isa);
    case_write(line, t);
    fputc('\n', line);
    fclose(line);
}

static void count_served(tally *sums, const trial *outcome) {
    sums->served++;
    sums->failed += outcome->verdict == FAILED;
    sums->mostly_zero += outcome->mostly_zero;
    char family[KERNEL_NAME_BYTES] = "(no plan)";
    sscanf(outcome->kernel, "%255[^ ,:]", family);
    int i = 0;
    while (sums->families[i].served && strcmp(sums->families[i].name, family) != 0)
        CHECK(++i < MOST_FAMILIES);
    memcpy(sums->families[i].name, family, sizeof family);
    sums->families[i].served++;
}

static int summarize(const tally *sums) {
    printf("%" PRId64 " served (%" PRId64 " mostly zero), %" PRId64 " declined, %" PRId64 " failed\n",
           sums->served, sums->mostly_zero, sums->declined, sums->failed);
    for (int i = 0; i < MOST_FAMILIES && sums->families[i].served; i++)
        printf("%8" PRId64 " %s\n", sums->families[i].served, sums->families[i].name);
    if (sums->served == 0)
        DIE("no case was served: %s", cg_last_error());
    if (sums->served >= ENOUGH_TO_JUDGE_DATA && sums->mostly_zero > sums->served * 9 / 10)
        DIE("nearly all results are mostly zero, which proves too little");
    return sums->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* ---- Running ---- */

static bool may_decline(const options *o) {
    return o->kernel || o->engine == CG_ENGINE_CPU || o->engine == CG_ENGINE_CUDNN;
}

/* False if the forced engine or family declined the case, or had nothing to do in it. */
static bool try_case(const char *program, const options *o, const test_case *t, tally *sums) {
    prepare_replay(program, o, t);
    if (o->verbose)
        fputs(replay, stdout);
    trial outcome = trial_run(t, (cg_engine)o->engine);
    const bool idle =
        outcome.verdict == PASSED && (outcome.kernel[0] == '(' || !strcmp(outcome.kernel, "fill"));
    if (may_decline(o) && (outcome.verdict == DECLINED || idle)) {
        sums->declined++;
        return false;
    }
    if (outcome.verdict == DECLINED) {
        printf("declined: %s\n", cg_last_error());
        outcome.verdict = FAILED;
    }
    if (outcome.verdict == FAILED)
        printf("FAILED with kernel %s\n%s\n", outcome.kernel, replay);
    else if (o->verbose)
        printf("passed with kernel %s\n", outcome.kernel);
    count_served(sums, &outcome);
    return true;
}

static bool is_done(const options *o, const tally *sums, time_t start) {
    const int64_t counted = sums->served - (o->telling ? sums->mostly_zero : 0);
    const bool late = o->seconds && time(NULL) - start >= o->seconds;
    return late || counted >= o->count || sums->failed >= o->failures || !device_wait();
}

static void try_random_cases(const char *program, const options *o, uint64_t seed, tally *sums) {
    rng r = {seed};
    const time_t start = time(NULL);
    for (int declined = 0; declined < MOST_DECLINED_IN_A_ROW && !is_done(o, sums, start);) {
        const test_case t = draw_case(&o->draw, &r);
        declined = try_case(program, o, &t, sums) ? 0 : declined + 1;
        for (int64_t i = 0; !declined && i < o->siblings && !is_done(o, sums, start); i++) {
            const test_case sibling = draw_sibling(&o->draw, t, &r);
            try_case(program, o, &sibling, sums);
        }
    }
}

/* Sorts a word into the options, or else into `t` and, but for the seed, the pinned words. */
static void read_word(const char *word, options *o, test_case *t, char pinned[LINE_BYTES]) {
    if (value_of(word, "kernel")) {
        o->kernel = value_of(word, "kernel");
    } else if (value_of(word, "isa")) {
        o->isa = value_of(word, "isa");
    } else if (!settings_read(option_settings, o, word)) {
        case_read(t, word);
        const size_t used = strlen(pinned);
        if (!value_of(word, "seed"))
            CHECK((size_t)snprintf(pinned + used, LINE_BYTES - used, " %s", word) < LINE_BYTES - used);
    }
}

static void open_device(options *o) {
    if (o->engine == CG_ENGINE_CUDA || o->engine == CG_ENGINE_CUDNN)
        o->device = CG_DEVICE_CUDA;
    if (o->device == CG_DEVICE_CUDA)
        device_use_cuda();
    if (o->engine == CG_ENGINE_CUDNN && cg_engine_probe(CG_ENGINE_CUDNN, device_in_use()) != CG_OK) {
        printf("skipped: %s\n", cg_last_error());
        exit(EXIT_SKIPPED);
    }
    if (o->kernel)
        CHECK_OK(cg_override("kernel", o->kernel));
    if (o->isa)
        CHECK_OK(cg_override("isa", o->isa));
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc == 2 && strcmp(argv[1], "--help") == 0) {
        fputs(usage, stdout);
        settings_list(stdout, option_settings);
        puts("\n  pad=N[xN[xN]] (before and after)\n  layout=... (of all three tensors)");
        settings_list(stdout, case_settings);
        return EXIT_SUCCESS;
    }
    static char pinned[LINE_BYTES];
    options o = default_options;
    test_case t = default_case;
    for (int i = 1; i < argc; i++) {
        char *rest = NULL;
        for (char *word = strtok_r(argv[i], " ", &rest); word; word = strtok_r(NULL, " ", &rest))
            read_word(word, &o, &t, pinned);
    }
    o.draw.pinned = pinned;
    o.draw.materialize = !may_decline(&o);
    open_device(&o);
    catch_crashes();

    static tally sums;
    if (t.size[0]) {
        case_settle(&t);
        o.verbose = true;
        try_case(argv[0], &o, &t, &sums);
    } else {
        try_random_cases(argv[0], &o, (uint64_t)t.seed, &sums);
    }
    return summarize(&sums);
}
