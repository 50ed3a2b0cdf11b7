/* Steps that need a process of their own, as the library keeps what it has loaded and planned. */
#ifndef TESTS_PROCESS_H
#define TESTS_PROCESS_H

/* Runs `step` in a forked child, which must neither hang nor crash, and gives what it returns. */
int process_run(int (*step)(const void *argument), const void *argument);

/* Fills the plan cache with new plans of one size, for the CPU, so that all earlier ones leave it. */
void process_flood_plans(void);

#endif
