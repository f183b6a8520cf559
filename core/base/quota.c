#include "base/quota.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Reads the file's first two numbers. A number that is missing, or is "max", gives 0. */
static void read_numbers(const char *root, const char *group, const char *name, double numbers[2]) {
  char path[2 * PATH_MAX], line[64] = "", *rest = NULL;
  snprintf(path, sizeof path, "%s%s/%s", root, group, name);
  FILE *file = fopen(path, "re");
  if (file && !fgets(line, sizeof line, file)) line[0] = '\0';
  if (file) fclose(file);
  numbers[0] = strtod(line, &rest);
  numbers[1] = strtod(rest, NULL);
}

static double own_quota(const char *group, bool unified) {
  double quota[2], period[2];
  if (unified) {
    read_numbers("/sys/fs/cgroup", group, "cpu.max", quota);
    period[0] = quota[1];
  } else {
    read_numbers("/sys/fs/cgroup/cpu", group, "cpu.cfs_quota_us", quota);
    read_numbers("/sys/fs/cgroup/cpu", group, "cpu.cfs_period_us", period);
  }
  return quota[0] > 0 && period[0] > 0 ? quota[0] / period[0] : INFINITY;
}

/* Every ancestor's limit applies. In a container, the mount's root is the group itself. */
static double inherited_quota(char *group, bool unified) {
  double quota = own_quota(group, unified);
  for (char *slash; (slash = strrchr(group, '/'));) {
    *slash = '\0';
    quota = fmin(quota, own_quota(group, unified));
  }
  return quota;
}

static bool lists_cpu(char *controllers) {
  for (char *name; (name = strsep(&controllers, ","));) {
    if (strcmp(name, "cpu") == 0) return true;
  }
  return false;
}

double lk_cpu_quota(void) {
  double quota = INFINITY;
  FILE *groups = fopen("/proc/self/cgroup", "re");
  if (!groups) return quota;
  for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) { /* "id:controllers:path" */
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
    bool unified = group && !controllers[0];
    if (group && (unified || lists_cpu(controllers))) quota = fmin(quota, inherited_quota(group, unified));
  }
  fclose(groups);
  return quota;
}
