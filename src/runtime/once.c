#include "runtime/once.h"

#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

cg_status cg_once_run(cg_once *once, cg_status (*setup)(void *), void *argument) {
    if (!atomic_load(&once->done)) {
        pthread_mutex_lock(&lock);
        if (!atomic_load(&once->done)) {
            once->status = setup(argument);
            if (once->status != CG_OK)
                (void)snprintf(once->message, sizeof once->message, "%s", cg_last_error());
            atomic_store(&once->done, true);
        }
        pthread_mutex_unlock(&lock);
    }
    return once->status == CG_OK ? CG_OK : CG_FAIL(once->status, "%s", once->message);
}
