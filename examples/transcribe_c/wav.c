#include "wav.h"

#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INTEGERS = 1, FLOATS = 3, EXTENSIBLE = 0xFFFE, LOBES = 16 };
static const double PI = 3.14159265358979323846;

typedef struct {
  unsigned encoding, channels, rate, width; /* the width of a sample is in bytes */
} format;

static uint64_t little_endian(const unsigned char *bytes, unsigned count) {
  uint64_t value = 0;
  while (count--) value = value << 8 | bytes[count];
  return value;
}

static double sample_at(const unsigned char *bytes, const format *form) {
  uint64_t bits = little_endian(bytes, form->width);
  if (form->encoding == FLOATS) {
    uint32_t low = (uint32_t)bits;
    float narrow;
    double wide;
    memcpy(&narrow, &low, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    return form->width == sizeof narrow ? narrow : wide;
  }
  double scaled = (double)bits / (double)((uint64_t)1 << (8 * form->width - 1));
  if (form->width == 1) return scaled - 1; /* only samples of one byte have no sign */
  return scaled < 1 ? scaled : scaled - 2;
}

/* Reads the chunks up to the samples, and gives the bytes that those are said to take. */
static const char *read_header(FILE *file, format *form, uint64_t *size) {
  unsigned char head[40];
  if (fread(head, 1, 12, file) != 12 || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4))
    return "it is not a WAV file";
  for (;;) {
    if (fread(head, 1, 8, file) != 8) return "it ends before its samples";
    *size = little_endian(head + 4, 4);
    if (!memcmp(head, "data", 4)) break;
    uint64_t left = *size + *size % 2; /* a chunk is padded to an even length */
    if (!memcmp(head, "fmt ", 4)) {
      size_t taken = fread(head, 1, *size < sizeof head ? (size_t)*size : sizeof head, file);
      if (taken < 16) return "its format is cut short";
      form->encoding = (unsigned)little_endian(head, 2);
      if (form->encoding == EXTENSIBLE && taken >= 26)
        form->encoding = (unsigned)little_endian(head + 24, 2);
      form->channels = (unsigned)little_endian(head + 2, 2);
      form->rate = (unsigned)little_endian(head + 4, 4);
      form->width = (unsigned)(little_endian(head + 14, 2) + 7) / 8;
      left -= taken;
    }
    while (left && getc(file) != EOF) left--;
  }
  if (!form->channels || form->rate < 1000) return "it has no channels, or no usable rate";
  if (form->encoding == INTEGERS ? form->width < 1 || form->width > 4
                                 : form->encoding != FLOATS || (form->width != 4 && form->width != 8))
    return "its samples are compressed, or of an unusual size; save it as 16-bit PCM";
  return NULL;
}

/* A recorder that writes to a pipe states too large a size, so the file's end counts too. */
static const char *read_frames(FILE *file, const format *form, uint64_t size, float **frames,
                               size_t *count) {
  size_t room = 0;
  for (uint64_t left = size / form->width / form->channels; left; left--) {
    double sum = 0;
    for (unsigned channel = 0; channel < form->channels; channel++) {
      unsigned char bytes[8];
      if (fread(bytes, form->width, 1, file) != 1) return ferror(file) ? strerror(errno) : NULL;
      sum += sample_at(bytes, form);
    }
    if (*count == room) {
      float *larger = realloc(*frames, (room = 2 * room + 65536) * sizeof *larger);
      if (!larger) return "it does not fit in memory";
      *frames = larger;
    }
    if (!isfinite((*frames)[(*count)++] = (float)(sum / form->channels)))
      return "some of its samples are not finite";
  }
  return NULL;
}

/* Interpolates with a sinc in a Hann window. A `cutoff` below 1 also removes the high tones. */
static float between(const float *frames, size_t count, double place, double cutoff) {
  double sum = 0, reach = LOBES / cutoff;
  for (size_t at = (size_t)ceil(fmax(place - reach, 0)); at < count && at < place + reach; at++) {
    double phase = PI * ((double)at - place) * cutoff;
    sum += frames[at] * (phase == 0 ? 1 : sin(phase) / phase) * (1 + cos(phase / LOBES)) / 2;
  }
  return (float)(sum * cutoff);
}

const char *read_wav(const char *path, unsigned rate, float **samples, size_t *count) {
  format form = {0, 0, 0, 0};
  float *frames = NULL;
  size_t frame_count = 0;
  uint64_t size = 0;
  FILE *file = fopen(path, "rb");
  if (!file) return strerror(errno);
  const char *failure = read_header(file, &form, &size);
  if (!failure) failure = read_frames(file, &form, size, &frames, &frame_count);
  fclose(file);
  if (!failure) {
    double step = (double)form.rate / rate, cutoff = fmin(1, 1 / step);
    *count = (size_t)((uint64_t)frame_count * rate / form.rate);
    *samples = calloc(*count + 1, sizeof **samples);
    if (!*samples) failure = "it does not fit in memory";
    for (size_t at = 0; !failure && at < *count; at++)
      (*samples)[at] = step == 1 ? frames[at] : between(frames, frame_count, at * step, cutoff);
  }
  free(frames);
  return failure;
}
