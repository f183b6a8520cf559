/* A step that is recorded once as a graph, and replayed.
 *
 * While it is recorded, the host does all that it always does, and the device's work goes into the graph,
 * which is launched at the end. So that call is an ordinary step. A replay launches the graph again, and must
 * repeat what the host did besides. Each layer adds a part for that, which also says whether the state that
 * it assumed still holds. */
#pragma once

#include "base/random.h"
#include "device/table.h"

LK_BEGIN_C

typedef struct lk_recording lk_recording;

/* NULL unless a step is being recorded. */
extern lk_recording *lk_active_recording;

typedef enum lk_fit {
  LK_OUTDATED, /* it refers to something that has been replaced */
  LK_UNFIT,    /* it begins in another state, which may come again */
  LK_FITS
} lk_fit;

/* Records and launches what `step` queues on the device. If that fails, what it had queued is launched all
 * the same. `*out` is NULL if the step worked but cannot be replayed, and the thread's message says why. */
lk_status lk_record(lk_device *device, lk_status (*step)(void *data), void *data, lk_recording **out);
lk_fit lk_recording_fit(const lk_recording *recording);
lk_status lk_recording_replay(lk_recording *recording);
/* Never blocks. */
void lk_recording_free(lk_recording *recording);

/* A bit for the index of each GPU that has been given work since the last call. */
uint64_t lk_devices_take_used(void);

/* Parts */

/* Any function may be NULL. `state` starts as zeros. */
typedef struct lk_part_type {
  size_t state_bytes;
  lk_status (*close)(void *state); /* once the step has returned; a failure is the step's */
  lk_fit (*fit)(const void *state);
  lk_status (*repeat)(void *state);   /* before a launch, in the order of the step */
  lk_status (*announce)(void *state); /* after all of those, for what binds other ranks to the launch */
  void (*destroy)(void *state);
} lk_part_type;

/* These five need an active recording. The state lives as long as that. */
lk_status lk_recording_add_part(const lk_part_type *type, void *state_address);
/* The only part of its type, which is added on first use. */
lk_status lk_recording_get_part(const lk_part_type *type, void *state_address);
/* Device memory that each launch fills from `*host`, which a part may rewrite. */
lk_status lk_recording_add_variable(size_t bytes, void **host, void **device);
/* Device memory that holds a copy of these bytes. */
lk_status lk_recording_add_constant(const void *host, size_t bytes, void **device);
/* Makes a stream that was taken in this step relative to `*base`, in device memory. */
lk_status lk_recording_rebase_random(lk_random *stream, const lk_random **base);

/* The rest do nothing unless a step is being recorded. */

/* Fails, for something that no replay could repeat. `deed` follows "cannot". */
lk_status lk_recording_refuse(const char *deed);
/* Gives up on replaying this call. The recording goes on. */
void lk_recording_spoil(const char *reason);
/* For what happens only now and then, but cannot be recorded: launches the graph so far, and lets the step go
 * on without one. */
lk_status lk_recording_interrupt(const char *reason);
/* For a back end, before it works on a device. It fails on another than the recording's. */
lk_status lk_recording_note_device(const lk_device *device);

/* Tells the active recording from all others, and is 0 with none. */
uint64_t lk_recording_number(void);
/* The recording whose launch is being prepared, or NULL. */
lk_recording *lk_recording_in_launch(void);
/* With an active recording: its graph will hold on to a communicator. */
lk_status lk_recording_note_communicator(const void *communicator);
/* Destroys the graphs that do, the unfinished one too, since it cannot be closed while they exist. */
void lk_recordings_release_communicator(const void *communicator);

LK_END_C
