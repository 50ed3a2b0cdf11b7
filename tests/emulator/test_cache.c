/* The disk cache of kernels. Each step is a process of its own, which makes one call and checks its result.
 */
#include <glob.h>
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../c/support/check.h"
#include "../c/support/device.h"
#include "../c/support/trial.h"
#include "scratch.h"

enum { RIVALS = 8 };

static const char ONE_KERNEL[] = "pass=bias type=f32 n=2 c=1 k=3 size=5",
                  OTHER_KERNEL[] = "pass=bias type=f64 size=5";

static scratch cache;

/* Root writes wherever it likes, unless it gives up its capabilities. */
static void obey_permissions(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
    CHECK(syscall(SYS_capset, &header, none) == 0);
}

static void start_call(const char *line) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child)
        return;
    test_case t = default_case;
    case_read(&t, line);
    case_settle(&t);
    device_use_cuda();
    _exit(trial_run(&t, CG_ENGINE_CUDA).verdict == PASSED ? EXIT_SUCCESS : EXIT_FAILURE);
}

static void finish_call(void) {
    int status = 0;
    CHECK(wait(&status) > 0 && status == 0);
}

static void make_call(const char *line) {
    start_call(line);
    finish_call();
}

/* How many files match below the cache folder. `first` is then the first one's path. */
static size_t find_files(const char *pattern, char first[PATH_MAX]) {
    glob_t found;
    if (glob(scratch_path(&cache, pattern), 0, NULL, &found) != 0)
        return 0;
    const size_t count = found.gl_pathc;
    snprintf(first, PATH_MAX, "%s", found.gl_pathv[0]);
    globfree(&found);
    return count;
}

static struct stat status_of(const char *path) {
    struct stat status;
    CHECK(stat(path, &status) == 0);
    return status;
}

/* A compile writes a new file while the old one still exists, so their inodes differ. */
static bool call_compiles(const char *file) {
    const ino_t before = status_of(file).st_ino;
    make_call(ONE_KERNEL);
    return status_of(file).st_ino != before;
}

static void flip_middle_byte(const char *path) {
    FILE *file = fopen(path, "r+b");
    const long middle = status_of(path).st_size / 2;
    CHECK(file && fseek(file, middle, SEEK_SET) == 0);
    const int byte = fgetc(file);
    CHECK(fseek(file, middle, SEEK_SET) == 0 && fputc(~byte, file) != EOF && fclose(file) == 0);
}

static void test_damage(const char *file) {
    CHECK(!call_compiles(file));
    CHECK(truncate(file, status_of(file).st_size / 2) == 0);
    CHECK(call_compiles(file));
    CHECK(truncate(file, 0) == 0);
    CHECK(call_compiles(file));
    flip_middle_byte(file);
    CHECK(call_compiles(file));
    CHECK(chmod(file, ACCESSPERMS) == 0); /* anyone could have written it */
    CHECK(call_compiles(file));
    CHECK(!call_compiles(file));
}

static void test_misplaced_file(const char *file) {
    char other[PATH_MAX];
    CHECK(unlink(file) == 0);
    make_call(OTHER_KERNEL);
    CHECK(find_files("*", other) == 1 && rename(other, file) == 0);
    CHECK(call_compiles(file));
}

static void test_read_only_folder(const char *file) {
    char found[PATH_MAX];
    CHECK(chmod(cache.folder, S_IRUSR | S_IXUSR) == 0);
    CHECK(!scratch_write(&cache, "probe", "", 0));
    make_call(OTHER_KERNEL);
    CHECK(find_files("*", found) == 1);
    CHECK(truncate(file, 1) == 0); /* and cannot be replaced */
    CHECK(!call_compiles(file) && status_of(file).st_size == 1);
    CHECK(chmod(cache.folder, S_IRWXU) == 0);
    CHECK(call_compiles(file));
}

static void test_unusable_folders(const char *file) {
    char found[PATH_MAX];
    CHECK(setenv("CONVGRAD_CACHE_DIR", file, 1) == 0); /* no folder at all */
    make_call(ONE_KERNEL);

    CHECK(unlink(file) == 0 && chmod(cache.folder, ACCESSPERMS) == 0);
    CHECK(setenv("CONVGRAD_CACHE_DIR", cache.folder, 1) == 0);
    const size_t before = find_files("*", found);
    make_call(ONE_KERNEL);
    CHECK(find_files("*", found) == before);
}

static void test_default_folder(void) {
    char file[PATH_MAX];
    CHECK(unsetenv("CONVGRAD_CACHE_DIR") == 0 &&
          setenv("XDG_CACHE_HOME", scratch_path(&cache, "new"), 1) == 0);
    make_call(ONE_KERNEL);
    CHECK(find_files("new/convgrad/*", file) == 1);
    CHECK((status_of(scratch_path(&cache, "new/convgrad")).st_mode & ACCESSPERMS) == S_IRWXU);
    CHECK(unlink(file) == 0 && rmdir(cache.path) == 0 && rmdir(scratch_path(&cache, "new")) == 0);

    /* A relative XDG_CACHE_HOME counts for nothing. */
    CHECK(chdir(cache.folder) == 0 && setenv("XDG_CACHE_HOME", "new", 1) == 0 &&
          setenv("HOME", cache.folder, 1) == 0);
    make_call(ONE_KERNEL);
    CHECK(find_files(".cache/convgrad/*", file) == 1 && unlink(file) == 0);
    CHECK(rmdir(".cache/convgrad") == 0 && rmdir(".cache") == 0);
}

int main(void) {
    obey_permissions();
    umask(0); /* the cache is private all the same */
    CHECK(scratch_create(&cache) && setenv("CONVGRAD_CACHE_DIR", cache.folder, 1) == 0);
    for (int i = 0; i < RIVALS; i++)
        start_call(ONE_KERNEL);
    for (int i = 0; i < RIVALS; i++)
        finish_call();
    char file[PATH_MAX];
    CHECK(find_files("*", file) == 1 && (status_of(file).st_mode & (S_IRWXG | S_IRWXO)) == 0);

    test_damage(file);
    test_misplaced_file(file);
    test_read_only_folder(file);
    test_unusable_folders(file);
    test_default_folder();
    scratch_remove(&cache);
    return EXIT_SUCCESS;
}
