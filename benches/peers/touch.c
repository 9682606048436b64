/* `install` compiles this by itself, so that, as in `async-ccl bench`, copies go to memcpy in libc,
 * sums are vectorised and unrolled, and no call is optimised away. */
#include "touch.h"

#include <string.h>

enum { LANES = 16 };
typedef uint32_t __attribute__((may_alias)) word;

void rewrite(float *data, size_t count, const float *period) {
    for (size_t at = 0; at < count; at += PERIOD)
        memcpy(data + at, period, (count - at < PERIOD ? count - at : PERIOD) * sizeof *data);
}

uint32_t checksum(const float *data, size_t count) {
    const word *line = (const word *)data;
    uint32_t sums[LANES] = {0}, sum = 0;
    for (; count >= LANES; count -= LANES, line += LANES)
        for (int i = 0; i < LANES; i++) sums[i] += line[i];
    for (int i = 0; i < LANES; i++) sum += sums[i];
    for (size_t i = 0; i < count * sizeof *data; i++) sum += ((const uint8_t *)line)[i];
    return sum;
}
