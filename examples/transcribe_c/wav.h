#ifndef WAV_H
#define WAV_H

#include <stddef.h>

/* Reads a WAV file of integers or floats, as the mean of its channels at `rate` samples a second.
 * Returns NULL and memory that the caller frees, or else the reason why it cannot. */
const char *read_wav(const char *path, unsigned rate, float **samples, size_t *count);

#endif
