/* What `--touch` does to the buffers, for every peer. It matches touch.rs of `async-ccl bench`. */
#include <stddef.h>
#include <stdint.h>

enum { PERIOD = 251 };

/* Fills `data` with copies of the PERIOD elements at `period`. */
void rewrite(float *data, size_t count, const float *period);

/* Reads all of `data`, a cache line at a time. */
uint32_t checksum(const float *data, size_t count);
