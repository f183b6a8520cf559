/* Where this process stands in a job, according to the launcher that started it. */
#pragma once

#include "store/store.h"

typedef struct lk_placement {
  const char *launcher; /* NULL if there is none, and then this is rank 0 of 1 */
  int rank, size;
  int local_rank; /* -1 if the launcher does not say */

  /* Where rank 0 serves the store: by a name, if all ranks are on this host, or else on a port. */
  char name[100];
  char host[256]; /* empty if nothing says */
  int port;
  const char *advice; /* how to say */
} lk_placement;

/* From the variables of torchrun, mpirun, srun or Kubeflow, whichever is innermost. */
lk_status lk_placement_read(lk_placement *out);
/* How many of this process another launcher has started. If several, it also says who, and by which variable.
 */
int lk_placement_outer_size(const char **name, const char **size_variable);
lk_status lk_placement_open_store(const lk_placement *placement, double timeout, lk_store **out);
