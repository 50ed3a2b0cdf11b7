#include "array.h"

#include "check.h"
#include "device.h"
#include "number.h"

enum { VECTOR_BYTES = 16 };

buffer buffer_create(int64_t payload, int64_t guard, int64_t misalignment, int fill) {
    buffer b = {.bytes = payload + 2 * guard + misalignment, .start = guard + misalignment};
    b.memory = device_allocate(b.bytes);
    b.image = memset(allocate(b.bytes, 1), fill, b.bytes);
    return b;
}

void buffer_upload(const buffer *b) { device_write(b->memory, b->image, b->bytes); }

void buffer_destroy(buffer *b) {
    device_free(b->memory);
    free(b->image);
    *b = (buffer){0};
}

bool buffer_is_intact(const buffer *b, int64_t from, int64_t to) {
    if (from == to)
        return true;
    char *now = allocate(to - from, 1);
    device_read(now, b->memory + from, to - from);
    const bool intact = memcmp(now, b->image + from, to - from) == 0;
    free(now);
    return intact;
}

array array_create(cg_dtype dtype, int rank, const int64_t *shape) {
    array a = {.tensor = {.dtype = dtype, .rank = rank, .device = device_in_use()}, .count = 1};
    for (int axis = 0; axis < rank; axis++)
        a.count *= a.tensor.shape[axis] = shape[axis];
    a.values = allocate(a.count, sizeof(double));
    return a;
}

void array_destroy(array *a) {
    free(a->values);
    buffer_destroy(&a->storage);
    *a = (array){0};
}

static void swap(int *a, int *b) {
    const int old_a = *a;
    *a = *b;
    *b = old_a;
}

/* The axes from outermost to innermost in memory. */
static void order_axes(int rank, placement where, rng *r, int *order) {
    for (int axis = 0; axis < rank; axis++)
        order[axis] = axis;
    for (int i = where.channel_axis; where.layout & LAYOUT_LAST && i + 1 < rank; i++)
        swap(&order[i], &order[i + 1]);
    for (int i = 1; where.layout & LAYOUT_SHUFFLED && i < rank; i++)
        swap(&order[i], &order[random_between(r, 0, i)]);
}

/* Sets the strides. Returns how many elements they span, and in `first` where the first one lies. */
static int64_t lay_out(cg_tensor *tensor, placement where, rng *r, int64_t *first) {
    const int64_t vector = VECTOR_BYTES / element_bytes(tensor->dtype);
    int order[CG_MAX_RANK] = {0};
    order_axes(tensor->rank, where, r, order);
    int64_t pitch = 1, span = 1;
    for (int i = tensor->rank - 1; i >= 0; i--) {
        const int axis = order[i];
        const int64_t extent = tensor->shape[axis] ? tensor->shape[axis] : 1;
        if (where.layout & LAYOUT_EXPANDED && percent(r, 60))
            continue;
        if (where.layout & LAYOUT_STEPPED && percent(r, 40))
            pitch *= 2;
        const bool flipped = where.layout & LAYOUT_FLIPPED && percent(r, 50);
        tensor->strides[axis] = flipped ? -pitch : pitch;
        *first += flipped ? (extent - 1) * pitch : 0;
        span += (extent - 1) * pitch;
        pitch *= extent + (where.layout & LAYOUT_SLICED && percent(r, 50) ? random_between(r, 1, 3) : 0);
        if (where.layout & LAYOUT_PITCHED && i == tensor->rank - 1)
            pitch = (pitch / vector + 1) * vector;
    }
    return span;
}

/* Where each element lies in the storage, in bytes. The caller frees it. */
static int64_t *locate_elements(const array *a) {
    const int64_t size = element_bytes(a->tensor.dtype);
    int64_t *places = allocate(a->count, sizeof *places), index[CG_MAX_RANK] = {0};
    for (int64_t i = 0; i < a->count; i++, next_index(&a->tensor, index)) {
        places[i] = (char *)a->tensor.data - a->storage.memory;
        for (int axis = 0; axis < a->tensor.rank; axis++)
            places[i] += index[axis] * a->tensor.strides[axis] * size;
    }
    return places;
}

void array_place(array *a, placement where, rng *r) {
    const cg_dtype dtype = a->tensor.dtype;
    const int64_t size = element_bytes(dtype);
    int64_t first = 0;
    const int64_t span = lay_out(&a->tensor, where, r, &first);
    const int64_t offset = where.layout & LAYOUT_OFFSET ? random_between(r, 1, VECTOR_BYTES / size - 1) : 0;
    a->storage = buffer_create(span * size, where.guard, offset * size, where.fill);
    a->tensor.data = a->storage.memory + a->storage.start + first * size;

    int64_t *places = locate_elements(a);
    for (int64_t i = 0; i < a->count; i++)
        write_element(a->storage.image + places[i], dtype, a->values[i]);
    for (int64_t i = 0; i < a->count; i++)
        a->values[i] = read_element(a->storage.image + places[i], dtype);
    free(places);
    buffer_upload(&a->storage);
}

bool array_fetch(array *a) {
    const buffer *b = &a->storage;
    char *now = allocate(b->bytes, 1);
    device_read(now, b->memory, b->bytes);
    int64_t *places = locate_elements(a);
    for (int64_t i = 0; i < a->count; i++) {
        a->values[i] = read_element(now + places[i], a->tensor.dtype);
        memcpy(b->image + places[i], now + places[i], element_bytes(a->tensor.dtype));
    }
    const bool intact = memcmp(now, b->image, b->bytes) == 0;
    free(places);
    free(now);
    return intact;
}
