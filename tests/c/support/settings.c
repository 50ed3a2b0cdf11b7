#include "settings.h"

#include <inttypes.h>

#include "check.h"

const char *value_of(const char *word, const char *key) {
    const size_t length = strlen(key);
    return strncmp(word, key, length) == 0 && word[length] == '=' ? word + length + 1 : NULL;
}

static const char *next_name(const char *names) {
    const char *bar = strchr(names, '|');
    return bar ? bar + 1 : NULL;
}

static int64_t find_name(const setting *s, const char *text, size_t length) {
    int64_t position = 0;
    for (const char *name = s->names; name; name = next_name(name), position++)
        if (strcspn(name, "|") == length && strncmp(name, text, length) == 0)
            return position;
    DIE("%s=%s: expected %s", s->key, text, s->names);
}

static int64_t read_flags(const setting *s, const char *text) {
    const size_t length = strcspn(text, "+");
    const int64_t flag = (INT64_C(1) << find_name(s, text, length)) >> 1;
    return flag | (text[length] ? read_flags(s, text + length + 1) : 0);
}

static void read_numbers(const setting *s, const char *text, int64_t *numbers, int count) {
    for (int i = 0; i < count; i++) {
        char *end;
        numbers[i] = strtoll(text, &end, 10);
        if (end == text || (*end && (*end != 'x' || i + 1 == count)))
            DIE("%s: '%s' is not a number", s->key, text);
        text = *end ? end + 1 : text;
    }
}

bool settings_read(const setting *table, void *object, const char *word) {
    for (const setting *s = table; s->key; s++) {
        const char *text = value_of(word, s->key);
        if (!text)
            continue;
        int64_t *member = (int64_t *)((char *)object + s->offset);
        if (s->kind == SETTING_NAME)
            *member = find_name(s, text, strlen(text));
        else if (s->kind == SETTING_FLAGS)
            *member = read_flags(s, text);
        else
            read_numbers(s, text, member, s->kind == SETTING_AXES ? CG_MAX_SPATIAL : 1);
        return true;
    }
    return false;
}

static void write_names(FILE *file, const setting *s, int64_t value) {
    /* One bit for each name to write. */
    int64_t wanted = s->kind == SETTING_FLAGS && value ? value << 1 : INT64_C(1) << value;
    for (const char *name = s->names; name; name = next_name(name), wanted >>= 1)
        if (wanted & 1)
            fprintf(file, "%.*s%s", (int)strcspn(name, "|"), name, wanted > 1 ? "+" : "");
}

void settings_write(FILE *file, const setting *table, const void *object, const void *defaults, int axes) {
    for (const setting *s = table; s->key; s++) {
        const int64_t *member = (const int64_t *)((const char *)object + s->offset);
        const int count = s->kind == SETTING_AXES ? axes : 1;
        if (memcmp(member, (const char *)defaults + s->offset, count * sizeof *member) == 0)
            continue;
        fprintf(file, " %s=", s->key);
        if (s->names)
            write_names(file, s, *member);
        for (int i = 0; !s->names && i < count; i++)
            fprintf(file, "%s%" PRId64, i ? "x" : "", member[i]);
    }
}

void settings_list(FILE *file, const setting *table) {
    for (const setting *s = table; s->key; s++) {
        const char *number = s->kind == SETTING_AXES ? "N[xN[xN]]" : "N";
        fprintf(file, "  %s=%s%s\n", s->key, s->names ? s->names : number,
                s->kind == SETTING_FLAGS ? "[+...]" : "");
    }
}
