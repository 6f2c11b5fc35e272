#ifndef WORK_H
#define WORK_H

typedef void workload(long n);

/* Exits with a message if there is none of that name. */
workload *find_workload(const char *name);

#endif
