#include "store/table.h"

#include "base/heap.h"

#include <errno.h>
#include <search.h>
#include <stdio.h>
#include <string.h>

enum { MAX_TABLE_BYTES = 256 << 20 };

/* The key, the value and the expected value follow this head. */
typedef struct request_head {
  uint32_t verb, key, value, expected;
} request_head;

typedef struct lk_entry {
  lk_bytes key, value; /* Both point into `bytes`. */
  char bytes[];
} lk_entry;

static char *append(char *place, lk_bytes bytes) {
  return bytes.length ? mempcpy(place, bytes.data, bytes.length) : place;
}

static lk_status check_lengths(size_t key, size_t value, size_t expected) {
  LK_REQUIRE(key <= LK_STORE_MAX_KEY, "a key may have %d bytes, got %zu", LK_STORE_MAX_KEY, key);
  LK_REQUIRE(LK_MAX(value, expected) <= LK_STORE_MAX_VALUE, "a value may have %d bytes, got %zu",
             LK_STORE_MAX_VALUE, LK_MAX(value, expected));
  return LK_OK;
}

lk_status lk_request_encode(const lk_store_request *request, char **encoded, size_t *length) {
  LK_TRY(check_lengths(request->key.length, request->value.length, request->expected.length));
  request_head head = {request->verb, (uint32_t)request->key.length, (uint32_t)request->value.length,
                       (uint32_t)request->expected.length};
  *length = sizeof head + head.key + head.value + head.expected;
  LK_TRY(LK_NEW(*encoded, *length));
  append(append(append(append(*encoded, LK_BYTES_OF(head)), request->key), request->value),
         request->expected);
  return LK_OK;
}

static lk_status decode(lk_bytes encoded, lk_store_request *request) {
  request_head head = {0};
  if (encoded.length >= sizeof head) memcpy(&head, encoded.data, sizeof head);
  LK_REQUIRE(head.verb <= LK_STORE_COUNT &&
                 encoded.length == sizeof head + head.key + head.value + head.expected,
             "a request is damaged");
  const char *key = encoded.data + sizeof head, *value = key + head.key;
  *request = (lk_store_request){
      (lk_store_verb)head.verb, {key, head.key}, {value, head.value}, {value + head.value, head.expected}};
  return check_lengths(head.key, head.value, head.expected);
}

static int compare(lk_bytes a, lk_bytes b) {
  if (a.length != b.length) return a.length < b.length ? -1 : 1;
  return a.length ? memcmp(a.data, b.data, a.length) : 0;
}

static int by_key(const void *a, const void *b) {
  return compare(((const lk_entry *)a)->key, ((const lk_entry *)b)->key);
}

static lk_entry *find(const lk_table *table, lk_bytes key) {
  lk_entry *const *node = tfind(&(lk_entry){key}, &table->root, by_key);
  return node ? *node : NULL;
}

static size_t weight(lk_bytes key, lk_bytes value) { return sizeof(lk_entry) + key.length + value.length; }

static void retire(lk_table *table, lk_entry *entry) {
  table->count--;
  table->bytes -= weight(entry->key, entry->value);
  free(table->deleted);
  table->deleted = entry;
}

static lk_status put(lk_table *table, lk_bytes key, lk_bytes value, lk_bytes *stored) {
  LK_REQUIRE(table->bytes + weight(key, value) <= MAX_TABLE_BYTES,
             "the store is full: it holds %d MiB at most", MAX_TABLE_BYTES >> 20);
  lk_entry *entry = NULL;
  LK_TRY(lk_heap_new((void *)&entry, 1, weight(key, value)));
  append(append(entry->bytes, key), value);
  entry->key = (lk_bytes){entry->bytes, key.length};
  entry->value = (lk_bytes){entry->bytes + key.length, value.length};
  lk_entry **node = tsearch(entry, &table->root, by_key);
  if (!node) {
    free(entry);
    return LK_FAIL(LK_ERROR_MEMORY, "out of memory");
  }
  if (*node != entry) retire(table, *node);
  *node = entry;
  table->count++;
  table->bytes += weight(key, value);
  *stored = entry->value;
  return LK_OK;
}

static bool parse_integer(lk_bytes text, long long *number) {
  char digits[24] = {0}, *end = NULL;
  if (text.length == 0 || text.length >= sizeof digits) return false;
  append(digits, text);
  errno = 0;
  *number = strtoll(digits, &end, 10);
  return errno == 0 && end == digits + text.length;
}

static lk_bytes in_decimal(lk_table *table, long long number) {
  return (lk_bytes){table->number, (size_t)snprintf(table->number, sizeof table->number, "%lld", number)};
}

static lk_status add(lk_table *table, const lk_store_request *request, lk_bytes *value) {
  long long sum = 0, amount = 0;
  LK_REQUIRE((!value->data || parse_integer(*value, &sum)) && parse_integer(request->value, &amount),
             "the value of '%.*s' is not an integer", (int)request->key.length, request->key.data);
  LK_REQUIRE(!__builtin_add_overflow(sum, amount, &sum), "the value of '%.*s' would overflow",
             (int)request->key.length, request->key.data);
  return put(table, request->key, in_decimal(table, sum), value);
}

lk_status lk_table_apply(lk_table *table, lk_bytes encoded, lk_bytes *value, bool *changed) {
  lk_store_request request;
  LK_TRY(decode(encoded, &request));
  lk_store_verb verb = request.verb;
  lk_entry *entry = find(table, request.key);
  *value = entry ? entry->value : (lk_bytes){0};
  *changed = verb == LK_STORE_SET || verb == LK_STORE_ADD || (verb == LK_STORE_DELETE && entry) ||
             (verb == LK_STORE_COMPARE_SET && compare(*value, request.expected) == 0);
  if (verb == LK_STORE_COUNT) *value = in_decimal(table, (long long)table->count);
  if (!*changed) return LK_OK;
  if (verb == LK_STORE_ADD) return add(table, &request, value);
  if (verb != LK_STORE_DELETE) return put(table, request.key, request.value, value);
  tdelete(entry, &table->root, by_key);
  retire(table, entry);
  return LK_OK;
}

bool lk_table_has(const lk_table *table, const char *key) {
  return find(table, (lk_bytes){key, strlen(key)});
}

void lk_table_clear(lk_table *table) {
  tdestroy(table->root, free);
  free(table->deleted);
  *table = (lk_table){0};
}
