#include "io/safetensors.h"

#include "device/table.h"
#include "io/elements.h"
#include "io/safetensors_format.h"
#include "io/source.h"
#include "tensor/layout.h"

#include <jansson.h>
#include <string.h>
#include <zlib.h>

/* What the header says of one tensor. The offsets count from the end of the header. */
typedef struct record {
  const char *name;
  lk_dtype dtype;
  lk_shape shape;
  long long begin, end;
} record;

/* The header's text */

/* Only for a file that has failed as safetensors, since a header's length may begin with any of these. */
static lk_status refuse_other_format(const char *start) {
  static const char *const formats[][2] = {
      {"PK\3\4", "a zip archive, as torch.save writes; convert it with safetensors.torch.save_file"},
      {"\x80", "a Python pickle, as older PyTorch writes; convert it with safetensors.torch.save_file"},
      {"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
      {"\x93NUMPY", "a NumPy array"},
      {"GGUF", "a GGUF file"},
      {"\x1f\x8b", "a gzipped file; unpack it first"},
      {"<", "a web page, as a failed download leaves"},
      {"{", "JSON, such as the index that lists a model's shards"},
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

static lk_status read_header(const lk_source *file, size_t length, json_t **header) {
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

static lk_status read_dtype(const json_t *field, lk_dtype *out) {
  const char *name = json_string_value(field);
  LK_EXPECT(name && strlen(name) == json_string_length(field), "its dtype is missing, or is not a name");
  for (*out = 0; *out < LK_DTYPE_COUNT; ++*out) {
    if (strcmp(name, lk_safetensors_dtypes[*out].name) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_IO,
                 "its dtype %.40s is not supported; these are: F64, F32, F16, BF16, I64, I32, U8 and BOOL",
                 name);
}

static bool is_list_of_counts(const json_t *list) {
  for (size_t i = 0; i < json_array_size(list); i++) {
    const json_t *count = json_array_get(list, i);
    if (!json_is_integer(count) || json_integer_value(count) < 0) return false;
  }
  return json_is_array(list);
}

static lk_status read_record(const json_t *fields, record *out) {
  LK_EXPECT(json_is_object(fields), "its description is not a JSON object");
  LK_TRY(read_dtype(json_object_get(fields, "dtype"), &out->dtype));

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
  long long bytes = numel * lk_dtype_size(out->dtype);
  LK_EXPECT(out->end - out->begin == bytes,
            "%s of shape %s takes %lld bytes, but its data_offsets are [%lld, %lld]",
            lk_dtype_name(out->dtype), LK_SHAPE_TEXT(&out->shape), bytes, out->begin, out->end);
  return LK_OK;
}

static int compare_records(const void *left, const void *right) {
  const record *a = left, *b = right;
  if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
  if (a->end != b->end) return a->end < b->end ? -1 : 1;
  return strcmp(a->name, b->name);
}

/* Every byte of the data belongs to exactly one tensor, so the tensors take no more memory than the file. */
static lk_status check_coverage(const record *sorted, size_t count, long long data_bytes) {
  long long covered = 0;
  for (size_t i = 0; i < count; i++) {
    const record *next = &sorted[i];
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

/* The data */

static bool is_checksum(const record *last) {
  return strcmp(last->name, LK_SAFETENSORS_CHECKSUM) == 0 && last->end - last->begin == sizeof(uint32_t);
}

static lk_status verify_checksum(const lk_source *file) {
  uint32_t stored = 0, found = 0;
  long long covered = file->size - (long long)sizeof stored;
  LK_AUTO_FREE uint8_t *piece = NULL;
  LK_TRY(LK_NEW(piece, LK_MIN(covered, LK_ELEMENTS_PIECE)));
  for (long long done = 0; done < covered; done += LK_ELEMENTS_PIECE) {
    size_t count = (size_t)LK_MIN(covered - done, LK_ELEMENTS_PIECE);
    LK_TRY(lk_source_read(file, done, piece, count));
    found = (uint32_t)crc32_z(found, piece, count);
  }
  LK_TRY(lk_source_read(file, covered, &stored, sizeof stored));
  LK_EXPECT(found == stored, "its checksum is %08x, but its contents give %08x", stored, found);
  return LK_OK;
}

static lk_status read_elements(const lk_source *file, long long offset, lk_dtype dtype, uint8_t *host,
                               size_t bytes) {
  LK_TRY(lk_source_read(file, offset, host, bytes));
  /* Other writers may store any byte for true, and kernels rely on 1. */
  for (size_t i = 0; dtype == LK_BOOL && i < bytes; i++) host[i] = host[i] != 0;
  return LK_OK;
}

static lk_status fill_tensor(const lk_source *file, long long offset, lk_tensor *tensor) {
  if (tensor->numel == 0) return LK_OK;
  lk_device *device = lk_tensor_device(tensor);
  uint8_t *data = lk_tensor_data(tensor);
  size_t bytes = lk_tensor_bytes(tensor);
  if (device->table->host_memory) return read_elements(file, offset, tensor->dtype, data, bytes);

  LK_AUTO_FREE uint8_t *piece = NULL;
  LK_TRY(LK_NEW(piece, LK_MIN(bytes, LK_ELEMENTS_PIECE)));
  for (size_t done = 0; done < bytes; done += LK_ELEMENTS_PIECE) {
    size_t count = LK_MIN(bytes - done, LK_ELEMENTS_PIECE);
    LK_TRY(read_elements(file, offset + (long long)done, tensor->dtype, piece, count));
    LK_TRY(lk_device_copy(device, data + done, lk_device_cpu(), piece, count));
  }
  return LK_OK;
}

static lk_status read_tensor(const lk_source *file, long long data_start, const record *about,
                             lk_device *device, lk_archive *out) {
  LK_AUTO lk_tensor *tensor = NULL;
  LK_TRY(lk_tensor_new(&about->shape, about->dtype, device, &tensor));
  LK_TRY(fill_tensor(file, data_start + about->begin, tensor));
  return lk_archive_add(out, about->name, tensor);
}

static lk_status blame_tensor(const char *name, lk_status status) {
  if (status != LK_OK) lk_error_prefix("tensor '%.200s'", name);
  return status;
}

static lk_status read_archive(const lk_source *file, lk_device *device, lk_archive *out) {
  uint64_t header_length = 0;
  json_auto_t *header = NULL;
  LK_TRY(read_header_length(file, &header_length));
  LK_TRY(read_header(file, header_length, &header));

  LK_AUTO_FREE record *records = NULL;
  LK_TRY(LK_NEW(records, json_object_size(header)));
  size_t count = 0;
  const char *name = NULL;
  json_t *fields = NULL;
  json_object_foreach(header, name, fields) {
    if (strcmp(name, LK_SAFETENSORS_NOTES) == 0) {
      LK_TRY(read_notes(fields, out));
    } else {
      records[count].name = name;
      LK_TRY(blame_tensor(name, read_record(fields, &records[count++])));
    }
  }
  qsort(records, count, sizeof *records, compare_records);
  long long data_start = 8 + (long long)header_length;
  LK_TRY(check_coverage(records, count, file->size - data_start));
  if (out->checksummed) {
    LK_EXPECT(count > 0 && is_checksum(&records[--count]),
              "it does not end with a checksum; lk.load reads a file that has only tensors");
    LK_TRY(verify_checksum(file));
  }
  for (size_t i = 0; i < count; i++)
    LK_TRY(blame_tensor(records[i].name, read_tensor(file, data_start, &records[i], device, out)));
  return LK_OK;
}

lk_status lk_safetensors_load(const char *path, lk_device *device, lk_archive *out) {
  LK_AUTO_SOURCE(file);
  LK_TRY(lk_source_open(path, &file));
  bool checksummed = out->checksummed;
  lk_status status = read_archive(&file, device, out);
  if (status == LK_OK) return LK_OK;
  lk_archive_clear(out);
  if (checksummed && status != LK_ERROR_MEMORY)
    lk_error_prefix("%s is damaged, or is not a checkpoint", path);
  else
    lk_error_prefix("cannot read %s", path);
  return status;
}
