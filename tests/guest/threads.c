/* Racing threads under a rain of timer signals. Its output differs from run to run, unless replayed. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

enum { THREADS = 3, ROUNDS = 600, LEAST_SIGNALS = 5 };

volatile long signals;
static volatile unsigned long race;

static void on_alarm(int signal)
{
    signals++;
    race = race * 31 + signal;
}

static void *mix(void *seed)
{
    for (long round = 0; round < ROUNDS || signals < LEAST_SIGNALS; round++) {
        race = race * 3 + (unsigned long)seed;
        /* A replay stops at a signal's address each time that it nears it. In a short loop that is slow. */
        asm volatile(".rept 2000\n jz 1f\n 1:\n .endr");
    }
    return NULL;
}

int main(void)
{
    struct itimerval often = { { 0, 4000 }, { 0, 4000 } };
    pthread_t threads[THREADS];

    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &often, NULL);
    for (long i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, mix, (void *)(i + 1));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    printf("signals=%ld race=%lu\n", signals, race);
    return 0;
}
