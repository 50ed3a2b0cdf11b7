/* Reads and writes the int64_t members of a struct as words of the form key=value. */
#ifndef TESTS_SETTINGS_H
#define TESTS_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef enum setting_kind {
    SETTING_NUMBER,
    SETTING_AXES, /* three numbers, written 4x5x6; a single one stands for all */
    SETTING_NAME, /* the position of a name in `names` */
    SETTING_FLAGS /* names joined by +; the first means none, the others are bits 0, 1, ... */
} setting_kind;

typedef struct setting {
    const char *key; /* NULL ends a table */
    size_t offset;
    setting_kind kind;
    const char *names; /* separated by | */
} setting;

/* The text after "key=", or NULL if the word has another key. */
const char *value_of(const char *word, const char *key);

/* False if the key is not in the table. Ends the program if the value is wrong. */
bool settings_read(const setting *table, void *object, const char *word);

/* Writes the members that differ from `defaults`, each after a space, and `axes` numbers of a SETTING_AXES.
 */
void settings_write(FILE *file, const setting *table, const void *object, const void *defaults, int axes);

void settings_list(FILE *file, const setting *table);

#endif
