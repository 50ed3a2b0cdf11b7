/* The twin of src/engines/cuda/device/ptx_wgmma.cuh. A product reads B and adds to its sums as late as it
 * may, so a missing wait shows. */
#pragma once

#include "engines/cuda/device/ptx_matrix.cuh"

/* The address of an element of B, by the PTX manual's "Shared Memory Matrix Layout". */
template <bool TRANSPOSED>
DEVICE uint32_t described_address(uint64_t descriptor, uint32_t column, uint32_t k) {
    const uint32_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
    const uint32_t stride = (descriptor >> 32 & 0x3fff) * 16, mode = descriptor >> 62;
    const uint32_t run = mode ? 256 >> mode : 16;
    const uint32_t along = (TRANSPOSED ? column : k) * (4 / PER_WORD), across = TRANSPOSED ? k : column;
    const bool exchanged = TRANSPOSED && mode == 0;
    const uint32_t plain = start + along / run * (exchanged ? stride : leading) +
                           across / 8 * (exchanged ? leading : stride) + across % 8 * run + along % run;
    return plain ^ (plain >> 3 & (run - 16));
}

struct pending_product {
    void (*complete)(const pending_product &);
    float *sums;
    fragments a;
    uint64_t b;
    int batch;
    uint64_t shared_a;
};

struct product_queue {
    static constexpr int CAPACITY = 256;
    pending_product *products;
    int begin, end, open_batch;
};

DEVICE product_queue &own_products() {
    static thread_local product_queue queues[EMULATOR_MOST_THREADS];
    product_queue &queue = queues[threadIdx.x];
    if (!queue.products)
        queue.products =
            (pending_product *)__builtin_malloc(product_queue::CAPACITY * sizeof(pending_product));
    return queue;
}

template <bool TRANSPOSED> DEVICE float described_element(uint64_t descriptor, int column, int k) {
    const char *place = shared_pointer(described_address<TRANSPOSED>(descriptor, column, k), 4 / PER_WORD);
    return element_of(TYPE == FLOAT32 ? *(const uint32_t *)place : *(const uint16_t *)place, 0);
}

template <bool TRANSPOSED> static void complete_product(const pending_product &product) {
    multiply_rows(product.sums, WIDTH, product.a, [b = product.b](const fragments *, int column, int k) {
        return described_element<TRANSPOSED>(b, column, k);
    });
}

template <bool TransposedA, bool TransposedB>
static void complete_shared_product(const pending_product &product) {
    float a[2][SUMMED];
    for (int half = 0; half < 2; half++)
        for (int k = 0; k < SUMMED; k++)
            a[half][k] = described_element<TransposedA>(
                product.shared_a, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half, k);
    add_products(product.sums, WIDTH, a,
                 [b = product.b](int column, int k) { return described_element<TransposedB>(b, column, k); });
    __syncwarp();
}

DEVICE void queue_product(pending_product product) {
    product_queue &queue = own_products();
    if (queue.end - queue.begin == product_queue::CAPACITY)
        emulator_fail("more products under way than are emulated");
    product.batch = queue.open_batch;
    queue.products[queue.end++ % product_queue::CAPACITY] = product;
}

template <bool TRANSPOSED> DEVICE void group_multiply(float *sums, const uint32_t (&a)[4], uint64_t b) {
    queue_product({complete_product<TRANSPOSED>, sums, {{a[0], a[1], a[2], a[3]}}, b});
}

template <bool TransposedA, bool TransposedB>
DEVICE void group_multiply(float *sums, uint64_t a, uint64_t b) {
    static_assert(TYPE != FLOAT32 || !(TransposedA || TransposedB));
    queue_product({complete_shared_product<TransposedA, TransposedB>, sums, {}, b, 0, a});
}

template <bool TRANSPOSED> DEVICE void store_matrices(uint32_t row, const uint32_t (&words)[4]) {
    if (row % 16 != 0)
        emulator_fail("a misaligned row for stmatrix");
    const uint32_t *rows = gather(row);
    for (int i = 0; i < 8; i++) {
        const int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2 + i % 2;
        ((uint16_t *)shared_pointer(rows[i / 2 * 8 + (TRANSPOSED ? c : r)], 16))[TRANSPOSED ? r : c] =
            words[i / 2] >> i % 2 * 16;
    }
}

DEVICE void products_begin() {}
DEVICE void products_commit() { own_products().open_batch++; }

template <int PENDING> DEVICE void products_wait() {
    product_queue &queue = own_products();
    for (; queue.begin < queue.end; queue.begin++) {
        const pending_product &product = queue.products[queue.begin % product_queue::CAPACITY];
        if (product.batch >= queue.open_batch - PENDING)
            return;
        product.complete(product);
    }
    __builtin_free(queue.products);
    queue = {};
}

DEVICE void pin(float &) {}
