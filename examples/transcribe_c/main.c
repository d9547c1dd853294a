/* Transcribes a WAV file as transcribe.py does, with two libraries from `sartor export`. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "decoder/decoder.h"
#include "encoder/encoder.h"
#include "tokens.h"
#include "wav.h"

enum { RATE = 16000, WINDOW = 30 * RATE, PAUSE = RATE / 5 };
/* The decoder takes a token, the encoder's outputs and its caches. It gives logits and its caches. */
enum { HEARD = 1, PAST = HEARD + ENCODER_OUTPUTS, CACHES = DECODER_OUTPUTS - 1 };
static const float SILENCE = 1e-3f; /* Whisper makes up words for a window with no louder sample */

static encoder_context *encoder;
static decoder_context *decoder;

static void fail(const char *what, const char *why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

/* Reads one token, and returns the likeliest of `first` to `last` to follow it. */
static int best_after(sartor_tensor *inputs, int64_t token, int first, int last) {
  sartor_tensor outputs[DECODER_OUTPUTS] = {{0}};
  inputs[0] = (sartor_tensor){&token, sizeof token, 2, {1, 1}};
  if (decoder_run(decoder, inputs, outputs)) fail("the decoder", decoder_error(decoder));
  /* An output stays valid until the end of the next run, so the caches go back in as they are. */
  memcpy(inputs + PAST, outputs + 1, CACHES * sizeof *outputs);
  const float *logits = outputs[0].data;
  int best = first;
  for (int each = first; each <= last; each++) best = logits[each] > logits[best] ? each : best;
  return best;
}

static void print_text(const float *samples, size_t count) {
  static float window[WINDOW];
  memset(window, 0, sizeof window);
  memcpy(window, samples, count * sizeof *samples);
  sartor_tensor sound = {window, sizeof window, 1, {WINDOW}}, inputs[DECODER_INPUTS] = {{0}};
  if (encoder_run(encoder, &sound, inputs + HEARD)) fail("the encoder", encoder_error(encoder));
  for (int each = PAST; each < DECODER_INPUTS; each++) {
    const int64_t *shape = decoder_input(each)->shape;
    inputs[each] = (sartor_tensor){window, 0, 4, {shape[0], shape[1], 0, shape[3]}}; /* empty */
  }

  int language = best_after(inputs, START, FIRST_LANGUAGE, LAST_LANGUAGE);
  best_after(inputs, language, 0, END);
  best_after(inputs, TRANSCRIBE, 0, END);
  int token = best_after(inputs, NO_TIMESTAMPS, 0, END);
  for (int printed = 0; token != END && printed < MOST_TOKENS; printed++) {
    fputs(TOKENS[token] + (!printed && TOKENS[token][0] == ' '), stdout);
    token = best_after(inputs, token, 0, END);
  }
  putchar('\n');
  fflush(stdout);
}

/* Returns up to 30 seconds' worth of samples, which end where the last five are quietest. */
static size_t window_length(const float *samples, size_t count) {
  size_t length = count;
  double least = INFINITY;
  for (size_t start = WINDOW - 5 * RATE; count > WINDOW && start < WINDOW; start += PAUSE) {
    double energy = 0;
    for (size_t at = start; at < start + PAUSE; at++) energy += (double)samples[at] * samples[at];
    if (length == count || energy < least) least = energy, length = start + PAUSE / 2;
  }
  return length;
}

static int is_audible(const float *samples, size_t count) {
  while (count--)
    if (fabsf(samples[count]) > SILENCE) return 1;
  return 0;
}

int main(int argc, char **argv) {
  float *samples;
  size_t count;
  if (argc != 2) fail("usage", "transcribe WAV");
  const char *failure = read_wav(argv[1], RATE, &samples, &count);
  if (failure) fail(argv[1], failure);
  if (!is_audible(samples, count)) fail(argv[1], "it is silent");
  if (encoder_create(&encoder, 0)) fail("the encoder", encoder_error(NULL));
  if (decoder_create(&decoder, 0)) fail("the decoder", decoder_error(NULL));
  for (size_t start = 0, length; start < count; start += length) {
    length = window_length(samples + start, count - start);
    if (is_audible(samples + start, length)) print_text(samples + start, length);
  }
  decoder_destroy(decoder);
  encoder_destroy(encoder);
  free(samples);
  return 0;
}
