/* Classifies a JPEG photo with a library that `sartor export` has written. README.md has the commands.
 *
 * The model must be named "net", take one uint8 RGB frame of a fixed size, and give float logits.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h>

#include "net.h"

enum { BEST = 5, CLASSES = NET_OUTPUT_0_BYTES / sizeof(float) };

static FILE *open_file(const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) perror(path), exit(1);
  return file;
}

/* Returns the photo's pixels. For a damaged file, libjpeg says why and ends the program. */
static uint8_t *read_photo(const char *path, size_t *width, size_t *height) {
  FILE *file = open_file(path);
  struct jpeg_error_mgr errors;
  struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors)};
  jpeg_create_decompress(&jpeg);
  jpeg_stdio_src(&jpeg, file);
  jpeg_read_header(&jpeg, TRUE);
  jpeg.out_color_space = JCS_RGB;
  jpeg_start_decompress(&jpeg);
  *width = jpeg.output_width, *height = jpeg.output_height;
  uint8_t *pixels = calloc(*height, 3 * *width);
  if (!pixels) perror(path), exit(1);
  while (jpeg.output_scanline < *height) {
    JSAMPROW row = pixels + 3 * *width * jpeg.output_scanline;
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  jpeg_destroy_decompress(&jpeg);
  fclose(file);
  return pixels;
}

/* Scales the middle square of the photo to the frame. A pixel is the mean of those that it covers. */
static void fit(const uint8_t *photo, size_t width, size_t height, sartor_tensor *frame) {
  size_t rows = frame->shape[1], columns = frame->shape[2], side = width < height ? width : height;
  photo += 3 * ((height - side) / 2 * width + (width - side) / 2);
  for (size_t at = 0; at < frame->nbytes; at++) {
    size_t row = at / 3 / columns, column = at / 3 % columns, sum = 0, count = 0;
    for (size_t y = row * side / rows; y * rows < (row + 1) * side; y++)
      for (size_t x = column * side / columns; x * columns < (column + 1) * side; x++)
        sum += photo[3 * (y * width + x) + at % 3], count++;
    ((uint8_t *)frame->data)[at] = (sum + count / 2) / count;
  }
}

static void print_best(float *logits, FILE *labels) {
  static char names[CLASSES][256];
  for (int n = 0; n < CLASSES; n++)
    if (fscanf(labels, " %255[^\r\n]%*[^\r\n]", names[n]) != 1) sprintf(names[n], "class %d", n);
  double total = 0;
  for (int n = 0; n < CLASSES; n++) total += exp(logits[n]);
  for (int place = 0; place < BEST; place++) {
    int best = 0;
    for (int n = 0; n < CLASSES; n++) best = logits[n] > logits[best] ? n : best;
    printf("%6.1f%%  %s\n", 100 * exp(logits[best]) / total, names[best]);
    logits[best] = -INFINITY;
  }
}

int main(int argc, char **argv) {
  if (argc != 3) return fprintf(stderr, "usage: %s PHOTO.jpg LABELS.txt\n", argv[0]), 2;
  static uint8_t pixels[NET_INPUT_0_BYTES];
  static float logits[CLASSES];
  const int64_t *shape = net_input(0)->shape;
  sartor_tensor frame = {pixels, sizeof pixels, 4, {1, shape[1], shape[2], 3}};
  sartor_tensor result = {.data = logits, .nbytes = sizeof logits};

  size_t width, height;
  uint8_t *photo = read_photo(argv[1], &width, &height);
  fit(photo, width, height, &frame);
  free(photo);

  net_context *context;
  if (net_create(&context, 0)) return fprintf(stderr, "%s\n", net_error(NULL)), 1;
  if (net_run(context, &frame, &result)) return fprintf(stderr, "%s\n", net_error(context)), 1;
  net_destroy(context);

  print_best(logits, open_file(argv[2]));
  return 0;
}
