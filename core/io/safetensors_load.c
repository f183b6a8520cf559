#include "io/safetensors.h"

#include "device/table.h"
#include "io/elements.h"
#include "io/safetensors_header.h"
#include "tensor/layout.h"

static lk_status read_elements(const lk_source *file, long long offset, const lk_stored_type *type,
                               uint8_t *host, int64_t count) {
  LK_TRY(lk_source_read(file, offset, host, (size_t)(count * type->bytes)));
  return lk_stored_decode(type, false, host, count);
}

static lk_status fill_tensor(const lk_source *file, long long offset, const lk_stored_type *type,
                             lk_tensor *tensor) {
  if (tensor->numel == 0) return LK_OK;
  lk_device *device = lk_tensor_device(tensor);
  uint8_t *data = lk_tensor_data(tensor);
  if (device->table->host_memory) return read_elements(file, offset, type, data, tensor->numel);

  int64_t width = lk_dtype_size(tensor->dtype), most = LK_MIN(tensor->numel, LK_ELEMENTS_PIECE / width);
  LK_AUTO_FREE uint8_t *piece = NULL;
  LK_TRY(LK_NEW(piece, most * width));
  for (int64_t done = 0; done < tensor->numel; done += most) {
    int64_t count = LK_MIN(tensor->numel - done, most);
    LK_TRY(read_elements(file, offset + done * type->bytes, type, piece, count));
    LK_TRY(lk_device_copy(device, data + done * width, lk_device_cpu(), piece, (size_t)(count * width)));
  }
  return LK_OK;
}

static lk_status read_tensor(const lk_source *file, long long data_start, const lk_safetensors_record *about,
                             lk_device *device, lk_archive *out) {
  LK_AUTO lk_tensor *tensor = NULL;
  LK_TRY(lk_tensor_new(&about->shape, about->dtype, device, &tensor));
  LK_TRY(fill_tensor(file, data_start + about->begin, about->stored, tensor));
  return lk_archive_add(out, about->name, tensor);
}

static lk_status read_archive(const lk_source *file, lk_device *device, lk_archive *out) {
  __attribute__((cleanup(lk_safetensors_header_clear))) lk_safetensors_header header = {0};
  LK_TRY(lk_safetensors_read_header(file, &header, out));
  const lk_safetensors_record *records = header.records;
  for (size_t i = 0; i < header.count; i++)
    LK_TRY(lk_safetensors_blame(records[i].name,
                                read_tensor(file, header.data_start, &records[i], device, out)));
  return LK_OK;
}

lk_status lk_safetensors_load(const char *path, lk_device *device, lk_archive *out) {
  LK_AUTO_SOURCE(file);
  LK_TRY(lk_source_open(path, &file));
  lk_status status = read_archive(&file, device, out);
  if (status == LK_OK) return LK_OK;
  lk_archive_clear(out);
  lk_error_prefix("cannot read %s", path);
  return status;
}
