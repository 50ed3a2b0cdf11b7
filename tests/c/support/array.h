/* A tensor of a test: its values as row-major doubles, and a copy on the device in any layout. */
#ifndef TESTS_ARRAY_H
#define TESTS_ARRAY_H

#include "convgrad.h"
#include "random.h"

/* Flags. With none, a tensor is dense and row-major. */
enum {
    LAYOUT_LAST = 1 << 0,     /* channels innermost */
    LAYOUT_SHUFFLED = 1 << 1, /* axes in any order */
    LAYOUT_SLICED = 1 << 2,   /* part of a larger tensor */
    LAYOUT_PITCHED = 1 << 3,  /* innermost rows padded to a multiple of 16 bytes */
    LAYOUT_STEPPED = 1 << 4,  /* every other position of some axes */
    LAYOUT_FLIPPED = 1 << 5,  /* negative strides on some axes */
    LAYOUT_EXPANDED = 1 << 6, /* stride 0 on some axes */
    LAYOUT_OFFSET = 1 << 7    /* aligned to less than 16 bytes */
};

/* Bytes that fill what lies around and between the elements. */
enum {
    FILL_NAN = 0xff,   /* in every float type: shows a stray read */
    FILL_LARGE = 0x4b, /* shows a read of unwritten scratch, where a NaN would only cause a recomputation */
    FILL_TINY = 0x11   /* changed by adding almost anything: shows a stray write */
};

/* Device memory between guards, and a host copy of what it should hold. */
typedef struct buffer {
    char *memory, *image;
    int64_t bytes; /* guards included */
    int64_t start; /* where the payload begins */
} buffer;

buffer buffer_create(int64_t payload, int64_t guard, int64_t misalignment, int fill);
void buffer_upload(const buffer *b);
void buffer_destroy(buffer *b);

/* Whether bytes [from, to) of the device's copy still equal the image. */
bool buffer_is_intact(const buffer *b, int64_t from, int64_t to);

typedef struct array {
    cg_tensor tensor; /* `data` stays NULL until array_place */
    int64_t count;
    double *values;
    buffer storage;
} array;

typedef struct placement {
    int64_t layout;
    int channel_axis;
    int64_t guard; /* bytes on either side */
    int fill;
} placement;

/* Full of zeros, on the host only. */
array array_create(cg_dtype dtype, int rank, const int64_t *shape);

/* Copies the values to the device, and updates them to what it holds: rounded, and repeated if expanded. */
void array_place(array *a, placement where, rng *r);

/* Reads the values back. False if a byte that belongs to no element has changed. */
bool array_fetch(array *a);

void array_destroy(array *a);

/* Steps `index` through the tensor in row-major order. */
static inline void next_index(const cg_tensor *tensor, int64_t *index) {
    for (int axis = tensor->rank - 1; axis >= 0 && ++index[axis] == tensor->shape[axis]; axis--)
        index[axis] = 0;
}

#endif
