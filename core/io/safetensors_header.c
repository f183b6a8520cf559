#include "io/safetensors_header.h"

#include "base/heap.h"
#include "io/safetensors_format.h"

#include <string.h>

/* The header's text */

/* Call this only for a file that has failed as safetensors, since a header's length may begin with any of
 * these. */
static lk_status refuse_other_format(const char *start) {
  static const char *const formats[][2] = {
      {"PK\3\4", "a zip archive, as torch.save writes; convert it with safetensors.torch.save_file"},
      {"\x80", "a Python pickle, as older PyTorch writes; convert it with safetensors.torch.save_file"},
      {"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
      {"\x93NUMPY", "a NumPy array"},
      {"GGUF", "a GGUF file"},
      {"\x1f\x8b", "a gzipped file; unpack it first"},
      {"<", "a web page, as a failed download leaves"},
      {"{", "JSON; the index of a model's shards is read only if its name ends in .json"},
  };
  for (int i = 0; i < LK_LENGTH(formats); i++) {
    LK_EXPECT(strncmp(start, formats[i][0], strlen(formats[i][0])) != 0,
              "it is not a safetensors file, and looks like %s", formats[i][1]);
  }
  return LK_FAIL(LK_ERROR_IO, "it is not a safetensors file: it does not begin with a header's length");
}

static lk_status read_header_length(const lk_source *file, uint64_t *length) {
  char start[32] = {0};
  LK_EXPECT(file->size >= 8, "it is truncated: it has %lld bytes, and the header's length alone takes 8",
            file->size);
  LK_TRY(lk_source_read(file, 0, start, (size_t)LK_MIN(file->size, (long long)sizeof start - 1)));
  memcpy(length, start, sizeof *length);
  if (*length > LK_SAFETENSORS_MOST_HEADER && start[8] != '{') return refuse_other_format(start);
  LK_EXPECT(*length <= LK_SAFETENSORS_MOST_HEADER,
            "its header is too large: it claims %llu bytes, and the format's limit is %d",
            (unsigned long long)*length, LK_SAFETENSORS_MOST_HEADER);
  LK_EXPECT((long long)*length <= file->size - 8,
            "it is truncated: its header needs %llu bytes, but %lld remain", (unsigned long long)*length,
            file->size - 8);
  return LK_OK;
}

static lk_status read_json(const lk_source *file, size_t length, json_t **header) {
  LK_EXPECT(length > 0, "it is not a safetensors file: its header is empty");
  LK_AUTO_FREE char *text = NULL;
  LK_TRY(LK_NEW(text, length));
  LK_TRY(lk_source_read(file, 8, text, length));
  json_error_t error;
  *header = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
  if (!*header) {
    enum json_error_code code = json_error_code(&error);
    const char *fault = code == json_error_duplicate_key      ? "gives a name twice"
                        : code == json_error_numeric_overflow ? "has a number that overflows"
                                                              : "is not valid JSON";
    return LK_FAIL(LK_ERROR_IO, "its header %s: %s, at byte %d", fault, error.text, 8 + error.position);
  }
  LK_EXPECT(json_is_object(*header), "its header is not a JSON object");
  return LK_OK;
}

/* The header's meaning */

static lk_status read_notes(json_t *notes, lk_archive *out) {
  LK_EXPECT(json_is_object(notes) || json_is_null(notes), "its metadata is not a JSON object");
  const char *key = NULL;
  json_t *text = NULL;
  json_object_foreach(notes, key, text) {
    LK_EXPECT(json_is_string(text), "its metadata '%s' is not a string", key);
    LK_TRY(lk_archive_add_note(out, key, json_string_value(text), json_string_length(text)));
  }
  return LK_OK;
}

static lk_status read_dtype(const json_t *field, const lk_stored_type **out) {
  const char *name = json_string_value(field);
  LK_EXPECT(name && strlen(name) == json_string_length(field), "its dtype is missing, or is not a name");
  *out = lk_stored_from_safetensors(name);
  LK_EXPECT(*out, "its dtype %.40s is not supported; these are: F64, F32, F16, BF16, BOOL, and I8 to U64",
            name);
  return LK_OK;
}

static bool is_list_of_counts(const json_t *list) {
  for (size_t i = 0; i < json_array_size(list); i++) {
    const json_t *count = json_array_get(list, i);
    if (!json_is_integer(count) || json_integer_value(count) < 0) return false;
  }
  return json_is_array(list);
}

static lk_status read_record(const json_t *fields, lk_safetensors_record *out) {
  LK_EXPECT(json_is_object(fields), "its description is not a JSON object");
  LK_TRY(read_dtype(json_object_get(fields, "dtype"), &out->stored));
  out->dtype = out->stored->dtype;

  const json_t *shape = json_object_get(fields, "shape");
  LK_EXPECT(is_list_of_counts(shape), "its shape must be a list of integers that are not negative");
  LK_EXPECT(json_array_size(shape) <= LK_MAX_DIMS, "its shape has %zu dimensions; the limit is %d",
            json_array_size(shape), LK_MAX_DIMS);
  out->shape.ndim = (int)json_array_size(shape);
  for (int dim = 0; dim < out->shape.ndim; dim++)
    out->shape.size[dim] = json_integer_value(json_array_get(shape, (size_t)dim));
  int64_t numel = 0;
  LK_TRY(lk_shape_count(&out->shape, &numel));

  const json_t *offsets = json_object_get(fields, "data_offsets");
  LK_EXPECT(is_list_of_counts(offsets) && json_array_size(offsets) == 2,
            "its data_offsets must be two integers that are not negative");
  out->begin = json_integer_value(json_array_get(offsets, 0));
  out->end = json_integer_value(json_array_get(offsets, 1));
  long long bytes = numel * out->stored->bytes;
  LK_EXPECT(out->end - out->begin == bytes,
            "%s of shape %s takes %lld bytes, but its data_offsets are [%lld, %lld]", out->stored->name,
            LK_SHAPE_TEXT(&out->shape), bytes, out->begin, out->end);
  return LK_OK;
}

static int compare_records(const void *left, const void *right) {
  const lk_safetensors_record *a = left, *b = right;
  if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
  if (a->end != b->end) return a->end < b->end ? -1 : 1;
  return strcmp(a->name, b->name);
}

/* Every byte of the data belongs to exactly one tensor, so the file's size bounds the tensors' memory. */
static lk_status check_coverage(const lk_safetensors_record *sorted, size_t count, long long data_bytes) {
  long long covered = 0;
  for (size_t i = 0; i < count; i++) {
    const lk_safetensors_record *next = &sorted[i];
    LK_EXPECT(i == 0 || next->begin >= covered, "the data of tensors '%s' and '%s' overlap",
              sorted[i - 1].name, next->name);
    LK_EXPECT(next->begin == covered, "there is a hole of %lld bytes before the data of tensor '%s'",
              next->begin - covered, next->name);
    LK_EXPECT(next->end <= data_bytes,
              "it is truncated: tensor '%s' ends at byte %lld of the data, which has %lld", next->name,
              next->end, data_bytes);
    covered = next->end;
  }
  LK_EXPECT(covered == data_bytes, "it ends with %lld bytes that belong to no tensor", data_bytes - covered);
  return LK_OK;
}

lk_status lk_safetensors_blame(const char *name, lk_status status) {
  if (status != LK_OK) lk_error_prefix("tensor '%.200s'", name);
  return status;
}

lk_status lk_safetensors_read_header(const lk_source *file, lk_safetensors_header *out, lk_archive *notes) {
  uint64_t length = 0;
  LK_TRY(read_header_length(file, &length));
  LK_TRY(read_json(file, length, &out->json));
  LK_TRY(LK_NEW(out->records, json_object_size(out->json)));
  const char *name = NULL;
  json_t *fields = NULL;
  json_object_foreach(out->json, name, fields) {
    if (strcmp(name, LK_SAFETENSORS_NOTES) == 0) {
      LK_TRY(read_notes(fields, notes));
    } else {
      out->records[out->count].name = name;
      LK_TRY(lk_safetensors_blame(name, read_record(fields, &out->records[out->count++])));
    }
  }
  qsort(out->records, out->count, sizeof *out->records, compare_records);
  out->data_start = 8 + (long long)length;
  return check_coverage(out->records, out->count, file->size - out->data_start);
}

void lk_safetensors_header_clear(lk_safetensors_header *header) {
  json_decref(header->json);
  free(header->records);
}
