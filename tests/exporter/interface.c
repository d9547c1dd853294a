/* Uses two exported libraries in one program, rightly and wrongly. test_c_interface.py has the models.
 * It is linked with --wrap, so that it can watch some functions of the C library and make them fail. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "rows.h"
#include "sum.h"

#define EXPECT(holds) ((holds) ? (void)0 : (printf("line %d: %s\n", __LINE__, #holds), exit(1)))
enum { WIDTH = 64, MOST_ROWS = 2000 };

static int is_counting, allocations, is_full;
int __real_posix_memalign(void **place, size_t alignment, size_t nbytes);
int __wrap_posix_memalign(void **place, size_t alignment, size_t nbytes) {
  if (is_counting) allocations++;
  return is_full ? ENOMEM : __real_posix_memalign(place, alignment, nbytes);
}

static int refuses_threads, is_child;
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*work)(void *), void *on) {
  return refuses_threads ? EAGAIN : __real_pthread_create(thread, how, work, on);
}

/* A worker may have held its mutex at the moment of a fork, so a child must not wait for one. */
int __real_pthread_mutex_lock(pthread_mutex_t *mutex);
int __wrap_pthread_mutex_lock(pthread_mutex_t *mutex) {
  if (is_child) _exit(1);
  return __real_pthread_mutex_lock(mutex);
}

static float table[MOST_ROWS][WIDTH];
static int64_t picks[MOST_ROWS];

typedef struct { sartor_tensor inputs[ROWS_INPUTS], outputs[ROWS_OUTPUTS]; } call;

static call call_for(int rows, int count) {
  call made = {{{table, sizeof table[0] * (size_t)rows, 2, {rows, WIDTH}},
                {picks, sizeof picks[0] * (size_t)count, 1, {count}}},
               {{NULL, 0, 0, {0}}}};
  return made;
}

static void expect_rows(rows_context *context, call *c) {
  int count = (int)c->inputs[1].shape[0];
  EXPECT(rows_run(context, c->inputs, c->outputs) == SARTOR_OK);
  EXPECT(strcmp(rows_error(context), "") == 0);
  const sartor_tensor *y = &c->outputs[0];
  EXPECT(y->rank == 2 && y->shape[0] == count && y->shape[1] == WIDTH);
  EXPECT(y->nbytes == sizeof table[0] * (size_t)count);
  for (int at = 0; at < count * WIDTH; at++)
    EXPECT(((float *)y->data)[at] == -table[picks[at / WIDTH]][at % WIDTH]);
}

/* The context must go on working afterwards. */
static void expect_error(rows_context *context, call c, int status, const char *message) {
  EXPECT(rows_run(context, c.inputs, c.outputs) == status);
  if (!strstr(rows_error(context), message)) printf("it says: %s\n", rows_error(context));
  EXPECT(strstr(rows_error(context), message));
  int was_full = is_full;
  call good = call_for(4, 1);
  is_full = 0;
  expect_rows(context, &good);
  is_full = was_full;
}

static void *run_many_sizes(void *unused) {
  rows_context *context;
  EXPECT(rows_create(&context, 2) == SARTOR_OK);
  for (int count = 0; count <= MOST_ROWS; count = 3 * count + 1) {
    call c = call_for(count + 4 + count % 2, count);
    expect_rows(context, &c);
    expect_rows(context, &c); /* the output still points into the context */
  }
  rows_destroy(context);
  return unused;
}

static void check_bad_arguments(void) {
  const int bad = SARTOR_BAD_ARGUMENT;
  rows_context *context;
  EXPECT(rows_create(NULL, 1) == bad && strstr(rows_error(NULL), "null pointer"));
  EXPECT(rows_create(&context, -1) == bad && !context && strstr(rows_error(NULL), "negative"));
  is_full = 1;
  EXPECT(rows_create(&context, 1) == SARTOR_NO_MEMORY && strstr(rows_error(NULL), "allocate"));
  is_full = 0;
  EXPECT(rows_create(&context, 0) == SARTOR_OK && strcmp(rows_error(NULL), "") == 0);

  const call good = call_for(4, 3);
  call c = good;
  EXPECT(rows_run(NULL, c.inputs, c.outputs) == bad && strstr(rows_error(NULL), "context"));
  EXPECT(rows_run(context, NULL, c.outputs) == bad && strstr(rows_error(context), "inputs"));
  EXPECT(rows_run(context, c.inputs, NULL) == bad && strstr(rows_error(context), "outputs"));
  c = good, c.inputs[0].rank = 77;
  expect_error(context, c, bad, "input 'x' must have rank 2, not 77");
  c = good, c.inputs[0].shape[1] = 5;
  expect_error(context, c, bad, "input 'x' must have shape [n, 64], not [4, 5]");
  c = good, c.inputs[0].shape[0] = -4;
  expect_error(context, c, bad, "impossible shape [-4, 64]");
  c = good, c.inputs[0].shape[0] = INT64_MAX;
  expect_error(context, c, bad, "impossible shape");
  c = good, c.inputs[1].nbytes = 23;
  expect_error(context, c, bad, "input 'picks' must have 24 bytes for its shape, not 23");
  c = good, c.inputs[1].data = NULL;
  expect_error(context, c, bad, "input 'picks' has a null pointer");
  c = good, c.inputs[0].data = (char *)table + 2;
  expect_error(context, c, bad, "input 'x' is not aligned to 4 bytes");
  expect_error(context, call_for(5, 3), bad, "n is 5, but the model needs");
  picks[2] = 4;
  expect_error(context, good, bad, "an index is out of range");
  picks[2] = 2;

  float own[3][WIDTH];
  c = good, c.outputs[0].data = own, c.outputs[0].nbytes = sizeof own - 1;
  expect_error(context, c, bad, "output 'y' needs 768 bytes, but its buffer has 767");
  c.outputs[0].nbytes = sizeof own;
  expect_rows(context, &c);
  EXPECT(c.outputs[0].data == own);
  c.outputs[0].data = (char *)own + 1;
  expect_error(context, c, bad, "output 'y' is not aligned");
  c.outputs[0].data = table[3];
  expect_error(context, c, bad, "output 'y' overlaps an input");

  is_full = 1;
  expect_error(context, call_for(MOST_ROWS, MOST_ROWS), SARTOR_NO_MEMORY, "cannot allocate");
  is_full = 0;
  c = call_for(MOST_ROWS, MOST_ROWS);
  expect_rows(context, &c);

  /* An output may be the next run's input, even where the next one needs a larger buffer. */
  c = call_for(4, 4);
  expect_rows(context, &c);
  call next = call_for(4, 1500);
  next.inputs[0] = c.outputs[0];
  EXPECT(rows_run(context, next.inputs, next.outputs) == SARTOR_OK);
  EXPECT(((float *)next.outputs[0].data)[1499 * WIDTH + 1] == table[3][1]);
  rows_destroy(context);
  rows_destroy(NULL);
  rows_reset(NULL);
}

static void check_state_in_given_memory(void) {
  static char memory[SUM_MEMORY_BYTES + 1];
  sum_context *context;
  EXPECT(!SUM_MAY_ALLOCATE && ROWS_MAY_ALLOCATE && SUM_INPUT_0_BYTES == 12);
  EXPECT(sum_create_in(&context, 1, memory, SUM_MEMORY_BYTES - 1) == SARTOR_BAD_ARGUMENT);
  EXPECT(sum_create_in(&context, 1, NULL, SUM_MEMORY_BYTES) == SARTOR_BAD_ARGUMENT);
  is_counting = 1;
  EXPECT(sum_create_in(&context, 1, memory + 1, SUM_MEMORY_BYTES) == SARTOR_OK);
  float x[3] = {10, 20, 30};
  for (int run = 0; run < 8; run++) {
    sartor_tensor in = {x, sizeof x, 1, {3}}, wrong = {x, 8, 1, {2}}, out = {NULL, 0, 0, {0}};
    if (run == 5) sum_reset(context);
    EXPECT(sum_run(context, &wrong, &out) == SARTOR_BAD_ARGUMENT);
    EXPECT(sum_run(context, &in, &out) == SARTOR_OK);
    EXPECT(((float *)out.data)[2] == 3 + 30 * (run % 5 + 1));
  }
  sum_destroy(context);
  is_counting = 0;
  EXPECT(allocations == 0);
}

/* Two arrays of outputs take turns, and a failed run frees the buffer that one of them points to. */
static void check_outputs_in_turn(void) {
  rows_context *context;
  EXPECT(rows_create(&context, 1) == SARTOR_OK);
  call first = call_for(4, 300), second = call_for(4, 300), third = call_for(4, MOST_ROWS);
  expect_rows(context, &first);
  expect_rows(context, &second);
  third.outputs[0] = first.outputs[0];
  picks[0] = 4;
  EXPECT(rows_run(context, third.inputs, third.outputs) == SARTOR_BAD_ARGUMENT);
  picks[0] = 0;
  expect_rows(context, &third);
  rows_destroy(context);
}

static void check_without_workers(void) {
  rows_context *context;
  call c = call_for(MOST_ROWS, MOST_ROWS);
  refuses_threads = 1;
  EXPECT(rows_create(&context, 2) == SARTOR_OK);
  refuses_threads = 0;
  expect_rows(context, &c);
  rows_destroy(context);

  EXPECT(rows_create(&context, 2) == SARTOR_OK);
  const struct timespec until_the_worker_sleeps = {0, 100000000};
  nanosleep(&until_the_worker_sleeps, NULL);
  int status;
  if (fork() == 0) {
    is_child = 1, c = call_for(MOST_ROWS, MOST_ROWS);
    expect_rows(context, &c);
    rows_destroy(context);
    _exit(0);
  }
  EXPECT(wait(&status) > 0 && status == 0);
  rows_destroy(context);
}

int main(void) {
  for (int row = 0; row < MOST_ROWS; row++) {
    picks[row] = row % 4;
    for (int column = 0; column < WIDTH; column++) table[row][column] = (float)(row * 100 + column);
  }
  EXPECT(strcmp(rows_input(1)->name, "picks") == 0 && rows_input(1)->type == SARTOR_INT64);
  EXPECT(rows_output(0)->shape[0] == -1 && rows_output(0)->shape[1] == WIDTH && !rows_output(1));
  check_bad_arguments();
  check_state_in_given_memory();
  check_outputs_in_turn();
  check_without_workers();
  pthread_t threads[3];
  for (int n = 0; n < 3; n++) EXPECT(pthread_create(&threads[n], NULL, run_many_sizes, NULL) == 0);
  for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);
  puts("all is well");
  return 0;
}
