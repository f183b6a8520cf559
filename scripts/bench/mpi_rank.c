/* One rank of Open MPI's side: mpi_rank SECONDS all_reduce BYTES. lockstep_rank.lua explains the timing. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { BLOCKS = 9 };

static float *values;
static int length;

static double largest_of_ranks(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

static double time_block(long count) {
  double started = MPI_Wtime();
  for (long i = 0; i < count; i++)
    MPI_Allreduce(MPI_IN_PLACE, values, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  return largest_of_ranks(MPI_Wtime() - started);
}

static int shortest_first(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_step(double seconds) {
  double cold = time_block(1), times[BLOCKS];
  if (seconds == 0) return cold;
  time_block(1);
  long count = 1;
  while (time_block(count) < seconds / BLOCKS / 1.5) count *= 2;
  for (int block = 0; block < BLOCKS; block++) times[block] = time_block(count) / (double)count;
  qsort(times, BLOCKS, sizeof *times, shortest_first);
  return times[BLOCKS / 2];
}

int main(int count, char **words) {
  int rank = 0;
  struct rusage usage;
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  length = count == 4 ? (int)(strtol(words[3], NULL, 10) / (long)sizeof *values) : 0;
  if (length <= 0 || !(values = calloc((size_t)length, sizeof *values))) MPI_Abort(MPI_COMM_WORLD, 2);
  double step_seconds = time_step(strtod(words[1], NULL));
  getrusage(RUSAGE_SELF, &usage);
  double peak = largest_of_ranks((double)usage.ru_maxrss);
  if (rank == 0) printf("result %g %.0f\n", step_seconds, peak);
  return MPI_Finalize();
}
