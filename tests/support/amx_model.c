/* The AMX instructions that we use, in plain C. Whatever would fault on the hardware aborts. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef union {
    uint8_t u[64];
    int8_t s[64];
    uint16_t bfloats[32];
    uint32_t words[16];
    float floats[16];
} Row;

static _Thread_local Row tiles[8][16];
static _Thread_local int is_configured;

static Row *tile(uint8_t number) {
    if (!is_configured || number >= 8) abort();
    return tiles[number];
}

/* It takes only palette 1 with eight whole tiles, so the other functions need not look at shapes. */
void ldtilecfg(const uint8_t *config) {
    for (int byte = 0; byte < 64; byte++) {
        int is_width = byte >= 16 && byte < 32 && byte % 2 == 0, is_height = byte >= 48 && byte < 56;
        if (config[byte] != (byte == 0 ? 1 : is_width ? 64 : is_height ? 16 : 0)) abort();
    }
    memset(tiles, 0, sizeof tiles);
    is_configured = 1;
}

void tilerelease(void) { is_configured = 0; }

void tilezero(uint8_t number) { memset(tile(number), 0, sizeof tiles[0]); }

void tileloadd64(uint8_t number, const char *address, int64_t pitch) {
    for (int row = 0; row < 16; row++) memcpy(tile(number) + row, address + row * pitch, 64);
}

void tileloaddt164(uint8_t number, const char *address, int64_t pitch) { tileloadd64(number, address, pitch); }

void tilestored64(uint8_t number, char *address, int64_t pitch) {
    for (int row = 0; row < 16; row++) memcpy(address + row * pitch, tile(number) + row, 64);
}

#define EACH_TERM(group)                                                  \
    Row *sums = tile(first), *lhs = tile(second), *rhs = tile(third);     \
    if (first == second || first == third || second == third) abort();    \
    for (int row = 0; row < 16; row++)                                    \
        for (int cell = 0; cell < 16; cell++)                             \
            for (int term = 0; term < group; term++)                      \
                for (int column = 0; column < 16; column++)

#define BYTE_PRODUCT(name, left, right)                                                                  \
    void name(uint8_t first, uint8_t second, uint8_t third) {                                            \
        EACH_TERM(4) sums[row].words[column] += lhs[row].left[4 * cell + term] * rhs[cell].right[4 * column + term]; \
    }

BYTE_PRODUCT(tdpbssd, s, s)
BYTE_PRODUCT(tdpbsud, s, u)
BYTE_PRODUCT(tdpbusd, u, s)
BYTE_PRODUCT(tdpbuud, u, u)

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }

static float widened(uint16_t code) {
    union { uint32_t bits; float number; } value = {(uint32_t)code << 16};
    return flushed(value.number);
}

void tdpbf16ps(uint8_t first, uint8_t second, uint8_t third) {
    EACH_TERM(2) {
        float product = widened(lhs[row].bfloats[2 * cell + term]) * widened(rhs[cell].bfloats[2 * column + term]);
        sums[row].floats[column] = flushed(sums[row].floats[column] + product);
    }
}
