#pragma once

/* Returns how many cores' worth of time this process's cgroups allow it, as `docker run --cpus` sets. May be
 * infinite. */
double lk_cpu_quota(void);
