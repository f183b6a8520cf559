#include "net/secret.h"

#include "base/heap.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <nettle/base16.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <nettle/version.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_IN_HOME "/.lockstep"
#define FILE_IN_HOME FOLDER_IN_HOME "/token"

enum { RANDOM_BYTES = 32, LONGEST_SECRET = 1024 };

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

static bool write_random_line(int fd) {
  uint8_t bytes[RANDOM_BYTES];
  char line[BASE16_ENCODE_LENGTH(RANDOM_BYTES) + 1];
  if (getrandom(bytes, sizeof bytes, 0) != sizeof bytes) return false;
  base16_encode_update(line, sizeof bytes, bytes);
  line[sizeof line - 1] = '\n';
  errno = ENOSPC; /* A short write sets no errno. */
  return write(fd, line, sizeof line) == sizeof line && fsync(fd) == 0;
}

/* Ranks on many hosts may do this at once. A link appears whole and never replaces a file, even over NFS, so
 * the first one wins and nobody reads half a secret. */
static lk_status make_file(const char *home, const char *path) {
  char temporary[PATH_MAX + 16];
  snprintf(temporary, sizeof temporary, "%s" FOLDER_IN_HOME, home);
  int fd = -1;
  if (mkdir(temporary, 0700) == 0 || errno == EEXIST) {
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    fd = mkostemp(temporary, O_CLOEXEC); /* mkostemp gives the file mode 0600. */
  }
  bool made = fd >= 0 && write_random_line(fd) && (link(temporary, path) == 0 || errno == EEXIST);
  int error = errno;
  if (fd >= 0) {
    close(fd);
    unlink(temporary);
  }
  return made ? LK_OK : LK_FAIL(LK_ERROR_IO, "cannot make %s: %s", path, strerror(error));
}

static lk_status find_file(char path[PATH_MAX]) {
  const char *home = variable("HOME");
  if (!home) return LK_FAIL(LK_ERROR_IO, "HOME is not set");
  if (snprintf(path, PATH_MAX, "%s" FILE_IN_HOME, home) >= PATH_MAX)
    return LK_FAIL(LK_ERROR_IO, "HOME is too long");
  return access(path, F_OK) == 0 ? LK_OK : make_file(home, path);
}

static lk_status read_open_file(int fd, const char *path, char **out) {
  struct stat file;
  LK_REQUIRE(fstat(fd, &file) == 0 && S_ISREG(file.st_mode), "%s must be a file that holds a secret", path);
  LK_REQUIRE(!(file.st_mode & (S_IRWXG | S_IRWXO)),
             "other users have access to the secret in %s (its mode is %04o). Remove the file to get a new "
             "secret, or `chmod 600` it",
             path, (unsigned)(file.st_mode & 07777));
  char text[LONGEST_SECRET + 2] = {0};
  ssize_t length = read(fd, text, sizeof text - 1);
  if (length < 0) return LK_FAIL(LK_ERROR_IO, "cannot read %s: %s", path, strerror(errno));
  LK_REQUIRE(length <= LONGEST_SECRET, "%s holds more than a secret's %d bytes", path, LONGEST_SECRET);
  while (length > 0 && strchr(" \t\r\n", text[length - 1])) text[--length] = '\0';
  LK_REQUIRE(length > 0 && strlen(text) == (size_t)length,
             "%s must hold a secret as a line of text. Remove the file to get a new one", path);
  return lk_heap_copy_string(text, out);
}

lk_status lk_secret_for(const lk_address *address, char **out) {
  const char *given = variable(LK_TOKEN_VARIABLE);
  if (given || lk_address_is_local(address)) return lk_heap_copy_string(given ? given : "", out);
  char path[PATH_MAX];
  if (find_file(path) != LK_OK) {
    if (lk_address_is_loopback(address)) return lk_heap_copy_string("", out);
    return LK_FAIL(
        LK_ERROR_COMM,
        "a job that reaches beyond loopback needs a secret, and there is no place to keep one (%s). "
        "Set " LK_TOKEN_VARIABLE " to the same long random text on every host",
        lk_error_message());
  }
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return LK_FAIL(LK_ERROR_IO, "cannot read %s: %s", path, strerror(errno));
  lk_status status = read_open_file(fd, path, out);
  close(fd);
  return status;
}

void lk_secret_advise(const lk_address *address) {
  const char *home = variable("HOME");
  if (variable(LK_TOKEN_VARIABLE)) return;
  lk_error_set("%s, and this one has none", lk_error_message());
  if (lk_address_is_local(address) || !home) return;
  lk_error_set("%s set, so its secret is in %s" FILE_IN_HOME ". Copy one host's file to the others, or set "
               "the same " LK_TOKEN_VARIABLE " on all",
               lk_error_message(), home);
}

lk_proof lk_secret_sign(const char *secret, const void *claim, size_t length) {
  struct hmac_sha256_ctx hmac;
  lk_proof proof;
  hmac_sha256_set_key(&hmac, strlen(secret), (const uint8_t *)secret);
  hmac_sha256_update(&hmac, length, claim);
#if NETTLE_VERSION_MAJOR < 4
  hmac_sha256_digest(&hmac, sizeof proof.bytes, proof.bytes);
#else
  hmac_sha256_digest(&hmac, proof.bytes);
#endif
  return proof;
}

bool lk_proofs_match(lk_proof a, lk_proof b) { return memeql_sec(&a, &b, sizeof a); }
