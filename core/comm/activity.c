#include "comm/job.h"

void lk_job_blame(int rank) { atomic_store(&lk_job()->ranks[lk_job_rank()].blames, rank + 1); }
