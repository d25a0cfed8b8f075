/* Times a loop of known length, and then classifies and times each spectrogram of the input. */
#include "board.h"
#include "keywords.h"

static unsigned char workspace[KEYWORDS_WORKSPACE_BYTES] __attribute__((aligned(KEYWORDS_WORKSPACE_ALIGNMENT)));
static int8_t spectrogram[KEYWORDS_ARG0_COUNT];
static int8_t probabilities[KEYWORDS_RESULT0_COUNT];

int main(void) {
    uint32_t ticks, trips = 500000;
    board_ticks();
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(trips) : : "cc");
    ticks = board_ticks();
    board_write(&ticks, sizeof ticks);

    while (board_read(spectrogram, sizeof spectrogram)) {
        board_ticks();
        if (keywords_call(spectrogram, probabilities, workspace)) return 1;
        ticks = board_ticks();
        board_write(&ticks, sizeof ticks);
        board_write(probabilities, sizeof probabilities);
    }
    return 0;
}
