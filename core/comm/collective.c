/* The one way into a collective: check the request, stage the tensor, and post the call. */
#include "autograd/in_place.h"
#include "autograd/leaf.h"
#include "comm/epoch.h"
#include "comm/progress.h"
#include "comm/recorded.h"
#include "tensor/copy.h"

#include <stdio.h>

static void (*site_locator)(lk_site *site);
static uint64_t collective_count;

void lk_site_set_locator(void (*locate)(lk_site *site)) { site_locator = locate; }

uint64_t lk_job_collective_count(void) { return collective_count; }

void lk_job_count_collective(void) { collective_count++; }

static bool works_in_place(lk_collective_kind kind) {
  return kind == LK_ALL_REDUCE || kind == LK_BROADCAST || kind == LK_REDUCE || kind == LK_SEND ||
         kind == LK_RECV;
}

static bool gathers(lk_collective_kind kind) { return kind == LK_ALL_GATHER || kind == LK_GATHER; }

static bool is_root(const lk_work *work) { return work->transfer.root == work->lane->board.index; }

static bool changes_input(const lk_work *work, lk_collective_kind kind) {
  return kind == LK_ALL_REDUCE || kind == LK_RECV || (kind == LK_BROADCAST && !is_root(work)) ||
         (kind == LK_REDUCE && is_root(work));
}

static bool uses_tensor(const lk_work *work, lk_collective_kind kind) {
  return kind != LK_BARRIER && (kind != LK_SCATTER || is_root(work));
}

/* A gradient that borrows its bucket's memory may be moved out by a backward. */
static bool needs_copy(const lk_tensor *tensor, bool async) {
  return !lk_tensor_is_contiguous(tensor) || (async && tensor->storage->lender);
}

static lk_status check_tensor(const lk_work *work, const lk_request *request) {
  lk_collective_kind kind = request->kind;
  const lk_tensor *tensor = request->tensor;
  if (!uses_tensor(work, kind)) return LK_OK;
  LK_REQUIRE(tensor, "expected a tensor, got nil");
  const lk_shape *shape = &tensor->layout.shape;
  if (changes_input(work, kind)) LK_TRY(lk_tensor_check_writable(tensor));
  /* The call keeps its place behind earlier ones in its lane, but a copy would be made at once. */
  LK_TRY(lk_claims_check_queued(tensor, changes_input(work, kind),
                                needs_copy(tensor, request->async) ? NULL : work->lane));
  LK_REQUIRE(!lk_collective_reduces(kind) || request->op != LK_AVG || lk_dtype_is_floating(tensor->dtype),
             "op \"avg\" needs a floating-point tensor, got %s", lk_dtype_name(tensor->dtype));
  if (works_in_place(kind) || gathers(kind) || request->rows) return LK_OK;
  LK_REQUIRE(shape->ndim > 0 && shape->size[0] % work->group->size == 0,
             "dimension 1 of shape %s does not divide into %d equal parts, one for each rank",
             LK_SHAPE_TEXT(shape), work->group->size);
  return LK_OK;
}

static void describe(const lk_request *request, lk_descriptor *call) {
  const lk_tensor *tensor = request->tensor;
  call->kind = request->kind;
  call->op = lk_collective_reduces(request->kind) ? request->op : LK_SUM;
  call->peer = lk_collective_peer_role(request->kind) ? (int)request->peer : 0;
  call->device_type = tensor ? (int)tensor->storage->device->table->type : -1;
  if (tensor) call->dtype = tensor->dtype;
  if (tensor) call->shape = tensor->layout.shape;
  if (request->purpose) snprintf(call->purpose, sizeof call->purpose, "%s", request->purpose);
  if (request->site)
    call->site = *request->site;
  else if (site_locator)
    site_locator(&call->site);
}

/* Member 0 makes the token, and the host's transport carries it along the same lane. */
static lk_status share_token(const lk_work *work, const lk_transport *transport, lk_token *token) {
  bool paired = work->call.kind == LK_SEND || work->call.kind == LK_RECV;
  if (work->lane->board.index == 0) LK_TRY(transport->make_token(token));
  LK_AUTO lk_tensor *bytes = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){1, {sizeof *token}}, LK_UINT8, lk_device_cpu(), &bytes));
  LK_TRY(lk_tensor_write(bytes, token));
  lk_site site;
  lk_text text = lk_text_over(site.text, sizeof site.text);
  lk_text_add(&text, "%s, before its %s", work->call.site.text, lk_collective_name(work->call.kind));
  lk_request request = {.kind = paired ? work->call.kind : LK_BROADCAST,
                        .site = work->call.site.text[0] ? &site : NULL,
                        .tensor = bytes,
                        .peer = paired ? work->call.peer : work->group->ranks[0],
                        .is_unasked = true,
                        .purpose = "connecting the GPUs"};
  LK_TRY(lk_collective(work->group, &request, NULL));
  return lk_tensor_read(bytes, token);
}

static lk_status connect(lk_work *work, lk_device *device) {
  const lk_transport *transport = work->transport = lk_transport_for(device->table->type);
  LK_REQUIRE(transport, "collectives on %s need NCCL, and Lockstep was built without it", device->name);
  lk_lane *lane = work->lane;
  lk_link *link = work->link = &lane->links[device->table->type];
  LK_REQUIRE(!link->device || link->device == device || !transport->queued,
             "the tensor is on %s, but this rank's collectives use %s", device->name, link->device->name);
  if (transport->queued && lane->is_typed) LK_TRY(lk_progress_check_device_is_free());
  if (link->device) return LK_OK;

  lk_token token = {0};
  lk_link fresh = {lane->board.size, lane->board.index, device, device->communication, lane->shared, NULL};
  /* On the common stream, a send that waits for its receiver would hold up every later call. */
  if (lane->board.name.lane != 0) LK_TRY(device->table->stream_create(device, true, &fresh.stream));
  if (transport->make_token) LK_TRY(share_token(work, transport, &token));
  LK_TRY(transport->connect(&fresh, &token));
  *link = fresh;
  work->connects = transport->make_token != NULL;
  return LK_OK;
}

static lk_status stage(lk_work *work, lk_tensor *tensor, bool async) {
  LK_TRY(lk_tensor_alias(tensor, tensor->layout, &work->input));
  work->changes_input = changes_input(work, work->call.kind);
  if (work->changes_input) lk_in_place_opaque(tensor, lk_collective_name(work->call.kind));
  if (!needs_copy(tensor, async)) return LK_OK;
  if (work->changes_input) lk_tensor_share(work->input, &work->target);
  return lk_tensor_duplicate(tensor, tensor->dtype, tensor->storage->device, &work->input);
}

static lk_status allocate_parts(lk_work *work, const lk_descriptor *like) {
  lk_collective_kind kind = work->call.kind;
  int size = work->group->size;
  lk_shape shape = like->shape.ndim ? like->shape : (lk_shape){1, {1}};
  int64_t row = lk_shape_product(&shape, 1, shape.ndim), total_rows = 0;
  for (int member = 0; member < size; member++) {
    if (work->rows[member] < 0) work->rows[member] = shape.size[0] / size;
    total_rows += work->rows[member];
    work->offsets[member + 1] = total_rows * row;
  }
  work->transfer.offsets = work->offsets;
  if (kind == LK_GATHER && !is_root(work)) return LK_OK;
  shape.size[0] = gathers(kind) || kind == LK_ALL_TO_ALL ? total_rows : work->rows[work->group->index];
  return lk_tensor_new(&shape, like->dtype, work->input ? work->input->storage->device : work->link->device,
                       &work->output);
}

lk_status lk_work_prepare(lk_work *work) {
  const lk_descriptor *like = work->call.kind == LK_SCATTER ? &work->source : &work->call;
  LK_REQUIRE(like->device_type == (int)work->transport->device_type,
             "the source's tensor is on %s, so this rank must pass a tensor on its own %s device too",
             lk_device_type_name((lk_device_type)like->device_type),
             lk_device_type_name((lk_device_type)like->device_type));
  lk_transfer *transfer = &work->transfer;
  bool in_place = work->input && works_in_place(work->call.kind);
  if (!in_place) LK_TRY(allocate_parts(work, like));
  transfer->kind = like->kind == LK_SEND || like->kind == LK_RECV ? LK_BROADCAST : like->kind;
  transfer->dtype = like->dtype == LK_BOOL ? LK_UINT8 : like->dtype;
  transfer->op = like->op;
  if (like->dtype == LK_BOOL)
    transfer->op = like->op == LK_SUM || like->op == LK_MAX_OP ? LK_MAX_OP : LK_MIN_OP;
  /* NCCL would round 1 / n to 16 bits, which biases every gradient. */
  work->divides = work->transport->queued && like->op == LK_AVG && lk_dtype_size(like->dtype) == 2;
  if (work->divides) transfer->op = LK_SUM;
  transfer->count = work->input ? work->input->numel : 0;
  transfer->input =
      work->input && (like->kind != LK_SCATTER || is_root(work)) ? lk_tensor_data(work->input) : NULL;
  transfer->output = in_place       ? lk_tensor_data(work->input)
                     : work->output ? lk_tensor_data(work->output)
                                    : NULL;
  if (!work->transport->queued) return LK_OK;

  /* After allocating: the new block may still be in use by work that is queued on the compute stream. */
  lk_device *device = work->link->device;
  LK_TRY(device->table->event_create(device, &work->queued));
  return lk_stream_follow(device, work->link->stream, device, device->compute);
}

static lk_status route(lk_work *work, const lk_request *request) {
  lk_group *group = work->group;
  const char *role = lk_collective_peer_role(request->kind);
  bool paired = request->kind == LK_SEND || request->kind == LK_RECV;
  int self = 0, peer = 0;
  LK_TRY(lk_group_find(group, lk_job_rank(), "rank", &self));
  if (role) LK_TRY(lk_group_find(group, request->peer, role, &peer));
  LK_REQUIRE(!paired || peer != self, "%s %d is this rank itself", role, lk_job_rank());
  work->transfer.root = paired ? 0 : peer;
  return lk_group_lane(group, request->kind, peer, &work->lane);
}

static lk_status begin(lk_work *work, const lk_request *request) {
  lk_collective_kind kind = request->kind;
  lk_tensor *tensor = request->tensor;
  LK_TRY(route(work, request));
  LK_TRY(check_tensor(work, request));
  describe(request, &work->call);
  LK_TRY(lk_recorded_call_admit(work));
  bool asked = !request->is_unasked;
  if (asked) lk_faults_meet(kind, &work->call.site);
  if (kind != LK_BARRIER) LK_TRY(connect(work, tensor ? tensor->storage->device : lk_device_cpu()));
  if (kind != LK_BARRIER && !works_in_place(kind)) {
    int size = work->group->size;
    LK_TRY(LK_NEW(work->rows, 2 * size + 1));
    work->offsets = work->rows + size;
    for (int member = 0; member < size; member++)
      work->rows[member] = request->rows ? request->rows[member] : -1;
  }
  if (tensor) LK_TRY(stage(work, tensor, request->async));
  if (tensor && !works_in_place(kind) && (kind != LK_SCATTER || is_root(work)))
    LK_TRY(lk_work_record(work, tensor));

  bool queued = work->transport && work->transport->queued;
  work->prepared = !gathers(kind) && kind != LK_SCATTER;
  work->call.eager = work->prepared && (queued ? !work->lane->is_typed : kind == LK_SEND);
  if (work->prepared && work->transport) LK_TRY(lk_work_prepare(work));
  LK_TRY(lk_progress_submit(work, request->async));
  lk_recorded_call_add(work, asked);
  collective_count += asked;
  if (!request->purpose) lk_count_shared_elements(tensor);
  /* Left for later, the launch would miss its overlap and lose its place among the other streams' work. But a
   * send has a stream of its own, and its first launch waits for the receiver, who may be sending too. */
  if (queued && kind != LK_SEND) lk_progress_await(work);
  return LK_OK;
}

lk_status lk_collective_start(lk_group *group, const lk_request *request, lk_work **out) {
  LK_TRY(lk_job_check_epoch());
  LK_TRY(lk_works_tidy(request->tensor));
  lk_work *work = NULL;
  LK_TRY(LK_NEW(work, 1));
  work->group = group;
  lk_status status = begin(work, request);
  if (status != LK_OK) {
    lk_work_destroy(work);
    return status;
  }
  lk_work_track(work);
  /* A call with a purpose is the library's own, which keeps its accesses in order itself. */
  if (request->async && !request->purpose && uses_tensor(work, request->kind))
    lk_work_claim(work, request->tensor);
  *out = work;
  return LK_OK;
}

lk_status lk_collective(lk_group *group, const lk_request *request, lk_tensor **result) {
  lk_work *work = NULL;
  LK_TRY(lk_collective_start(group, request, &work));
  lk_status status = lk_work_wait(work, result);
  lk_work_release(work);
  return status;
}
