/* Touching a page that the file no longer has raises SIGBUS. While a reader runs, our handler answers that by
 * putting zeros in the file's place, so the reader finishes and its result is thrown away. */
#include "io/mapping.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* One thread at a time calls into the runtime. */
static lk_mapping *_Atomic in_use;
static atomic_bool faulted;
static struct sigaction displaced;

static void on_bus_error(int number, siginfo_t *about, void *context) {
  (void)context;
  const lk_mapping *mapping = in_use;
  size_t size = (size_t)mapping->file.size;
  if (about->si_code > 0 && (uintptr_t)about->si_addr - (uintptr_t)mapping->bytes < size &&
      mmap((void *)mapping->bytes, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE,
           -1, 0) != MAP_FAILED) {
    faulted = true;
    return;
  }
  sigaction(number, &displaced, NULL); /* it is not ours */
  raise(number);
}

lk_status lk_mapping_start(lk_mapping *mapping) {
  if (mapping->file.size == 0) return LK_OK;
  void *bytes = mmap(NULL, (size_t)mapping->file.size, PROT_READ, MAP_SHARED, mapping->file.fd, 0);
  LK_EXPECT(bytes != MAP_FAILED, "it cannot be mapped: %s", strerror(errno));
  mapping->bytes = bytes;
  return LK_OK;
}

lk_status lk_mapping_use(lk_mapping *mapping, void (*reader)(void *data), void *data) {
  in_use = mapping;
  faulted = false;
  sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &displaced);
  reader(data);
  sigaction(SIGBUS, &displaced, NULL);

  struct stat now; /* the rest of a file's last page reads as zeros, with no signal */
  LK_EXPECT(fstat(mapping->file.fd, &now) == 0, "%s", strerror(errno));
  mapping->broken = mapping->broken || faulted || now.st_size < mapping->file.size;
  LK_EXPECT(now.st_size >= mapping->file.size, "it was truncated from %lld bytes to %lld after it was opened",
            mapping->file.size, (long long)now.st_size);
  LK_EXPECT(!mapping->broken, "it was rewritten after it was opened, or its disk has failed; open it again");
  return LK_OK;
}

void lk_mapping_end(lk_mapping *mapping) {
  if (mapping->bytes) munmap((void *)mapping->bytes, (size_t)mapping->file.size);
  mapping->bytes = NULL;
  lk_source_close(&mapping->file);
}
