/* Runs step tables on an emulated processor, for emulated.py, which defines the capital names.
 *
 * It is linked with the generated interpreter and thread pool. It reads requests until its input
 * ends. A number is a 64-bit word, and a block is a number of bytes followed by those bytes.
 *
 * A request is a block with the path of a library of kernels, a block with their names, a block
 * with the registers, a count of buffers, and a count of those that lie in slots, which come first.
 * Each buffer is the number of the register that is to hold its address, and a block. The reply is
 * the instruction that failed, or -1, and then the bytes of the slots.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

int run(int64_t *registers, int first);
void *work(void *record);

static _Alignas(128) int64_t pool[POOL_THREADS + THREAD_COUNT * THREAD_WORDS];

static void fail(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  exit(1);
}

static int64_t word_of(void *address) { return (int64_t)(uintptr_t)address; }
static void *address_in(int64_t word) { return (void *)(uintptr_t)word; }

static void *allocate(size_t nbytes) {
  void *block;
  if (posix_memalign(&block, 64, nbytes + 1)) fail("out of memory");
  return memset(block, POISON, nbytes);
}

static int64_t read_number(void) {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
  return number;
}

static void *read_block(size_t *nbytes) {
  void *block = allocate(*nbytes = (size_t)read_number());
  if (fread(block, 1, *nbytes, stdin) != *nbytes) fail("a request ends early");
  return block;
}

static void start_workers(void) {
  void *functions[] = {C_FUNCTIONS};
  for (size_t n = 0; n < sizeof functions / sizeof *functions; n++) pool[n] = word_of(functions[n]);
  pool[POOL_MOST_THREADS] = THREAD_COUNT;
  for (int number = 1; number < THREAD_COUNT; number++) {
    int64_t *own = pool + POOL_THREADS + number * THREAD_WORDS;
    own[THREAD_POOL] = word_of(pool);
    own[THREAD_NUMBER] = number;
    pthread_mutex_init((pthread_mutex_t *)(own + THREAD_MUTEX), NULL);
    pthread_cond_init((pthread_cond_t *)(own + THREAD_CONDITION), NULL);
    if (pthread_create((pthread_t *)(own + THREAD_THREAD), NULL, work, own)) fail("no thread");
  }
}

/* Returns the instruction that failed, or -1. The only buffer that it allocates is the scratch. */
static int64_t run_table(int64_t *registers) {
  const int64_t *code = address_in(registers[REGISTER_CODE]);
  for (int at = 0;;) {
    at = run(registers, at);
    if (at < 0 && registers[REGISTER_FAILED]) return ~at;
    if (at < 0) continue;
    const int64_t *row = code + INSTRUCTION_WORDS * at;
    if (row[0] != OPCODE_RESERVE) return row[0] == OPCODE_END ? -1 : at;
    registers[SCRATCH + SLOT_ADDRESS] = word_of(allocate((size_t)registers[row[2]]));
    registers[SCRATCH + SLOT_CAPACITY] = registers[row[2]];
  }
}

static void serve(void) {
  size_t nbytes, name_bytes;
  char *path = read_block(&nbytes), *names = read_block(&name_bytes);
  int64_t *registers = read_block(&nbytes);
  void *library = dlopen(path, RTLD_NOW);
  if (!library) fail(dlerror());
  int64_t *kernels = allocate(name_bytes * sizeof *kernels), *next = kernels;
  for (char *name = names; name < names + name_bytes; name += strlen(name) + 1)
    if (!(*next++ = word_of(dlsym(library, name)))) fail(dlerror());
  registers[REGISTER_KERNELS] = word_of(kernels);
  registers[REGISTER_POOL] = word_of(pool);

  int64_t count = read_number(), slots = read_number();
  struct { void *data; size_t nbytes; } buffers[count];
  for (int n = 0; n < count; n++) {
    int64_t place = read_number();
    registers[place] = word_of(buffers[n].data = read_block(&buffers[n].nbytes));
  }
  int64_t failed = run_table(registers);
  fwrite(&failed, sizeof failed, 1, stdout);
  for (int n = 0; n < slots; n++) fwrite(buffers[n].data, 1, buffers[n].nbytes, stdout);
  fflush(stdout);

  for (int n = 0; n < count; n++) free(buffers[n].data);
  void *rest[] = {address_in(registers[SCRATCH + SLOT_ADDRESS]), kernels, registers, names, path};
  for (size_t n = 0; n < sizeof rest / sizeof *rest; n++) free(rest[n]);
  dlclose(library);
}

int main(void) {
  start_workers();
  for (;;) serve();
}
