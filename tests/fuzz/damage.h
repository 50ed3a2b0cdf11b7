/* Wrong and enormous calls: a legal one with some of its numbers replaced. */
#ifndef TESTS_FUZZ_DAMAGE_H
#define TESTS_FUZZ_DAMAGE_H

#include "../c/support/case.h"
#include "bytes.h"

/* Checks and plans such a call, but cannot run it, as its tensors may reach beyond their memory. False
 * unless it is either refused with a reason or planned within its limit, with nothing written. */
bool survives_damage(const test_case *t, bytes *b);

#endif
