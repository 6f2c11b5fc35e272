/*
 * Both ends of the network tests. Every wait is bounded.
 *   peer serve ADDRESS PORT         answers on TCP and UDP, and prints "ready"
 *   peer greet ADDRESS PORT         the same, but only says "greetings" on TCP
 *   peer names ADDRESS              a name server that gives every name the address 192.0.2.7
 *   peer up|down ADDRESS PORT N     sends or fetches N bytes, and prints how many arrived intact
 *   peer trips ADDRESS PORT N       sends N single bytes, each after the answer to the one before
 *   peer udp ADDRESS PORT           sends a datagram, and prints the answer
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A prime, so that lost or repeated segments cannot line up again. */
enum { PERIOD = 250007, CHUNK = 1 << 17, PATIENCE_S = 20 };

static unsigned char pattern[PERIOD + CHUNK], buffer[CHUNK];

struct request {
    uint64_t verb, count;
};

static void fill_pattern(void)
{
    for (uint64_t at = 0; at < sizeof pattern; at++)
        pattern[at] = at < PERIOD ? at * at * 0x9e3779b97f4a7c15 >> 56 : pattern[at - PERIOD];
}

static int open_socket(int type, const char *address, int port, int is_server)
{
    struct sockaddr_in place = {AF_INET, htons(port), {inet_addr(address)}, {0}};
    struct timeval patience = {is_server ? 0 : type == SOCK_DGRAM ? 1 : PATIENCE_S, 0};
    int fd = socket(AF_INET, type, 0), on = 1;

    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (is_server ? bind(fd, (void *)&place, sizeof place) : connect(fd, (void *)&place, sizeof place))
        err(1, "%s:%d", address, port);
    return fd;
}

static uint64_t chunk(uint64_t left) { return left < CHUNK ? left : CHUNK; }

static void send_pattern(int fd, uint64_t count)
{
    for (ssize_t sent, at = 0; (uint64_t)at < count; at += sent)
        if ((sent = write(fd, pattern + at % PERIOD, chunk(count - at))) <= 0)
            err(1, "send");
}

/* Returns how many bytes were right. */
static uint64_t check_pattern(int fd, uint64_t count)
{
    uint64_t at = 0;

    for (ssize_t got; at < count && (got = read(fd, buffer, chunk(count - at))) > 0; at += got)
        if (memcmp(buffer, pattern + at % PERIOD, got))
            break;
    return at;
}

static void answer(int fd)
{
    struct request request;

    if (recv(fd, &request, sizeof request, MSG_WAITALL) != sizeof request)
        return;
    if (request.verb == 'd') {
        send_pattern(fd, request.count);
    } else if (request.verb == 'u') {
        request.count = check_pattern(fd, request.count);
        send(fd, &request.count, sizeof request.count, 0);
    } else {
        while (read(fd, buffer, 1) == 1 && write(fd, buffer, 1) == 1) {}
    }
}

/* Turns a query into its answer, and returns the new size. */
static ssize_t resolve(void)
{
    static const unsigned char record[] = {0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 192, 0, 2, 7};
    size_t end = 12 + strlen((char *)buffer + 12) + 5;
    int is_for_address = buffer[end - 3] == 1;

    memcpy(buffer + 2, (unsigned char[]){0x81, 0x80, 0, 1, 0, is_for_address, 0, 0, 0, 0}, 10);
    memcpy(buffer + end, record, sizeof record);
    return end + is_for_address * sizeof record;
}

static void greet(int fd) { dprintf(fd, "greetings\n"); }

static void serve(const char *address, int port, void (*handle)(int))
{
    struct pollfd fds[] = {{open_socket(SOCK_STREAM, address, port, 1), POLLIN, 0},
                           {open_socket(SOCK_DGRAM, address, port, 1), POLLIN, 0}};

    listen(fds[0].fd, 128);
    signal(SIGCHLD, SIG_IGN);
    puts("ready");
    fflush(stdout);
    while (poll(fds, 2, 3600 * 1000) > 0) {
        if (fds[0].revents) {
            int fd = accept(fds[0].fd, NULL, NULL);
            if (!fork()) {
                handle(fd);
                _exit(0);
            }
            close(fd);
        }
        if (fds[1].revents) {
            struct sockaddr_in sender;
            socklen_t length = sizeof sender;
            ssize_t size = recvfrom(fds[1].fd, buffer, 512, 0, (void *)&sender, &length);
            sendto(fds[1].fd, buffer, port == 53 ? resolve() : size, 0, (void *)&sender, length);
        }
    }
}

static int exchange_datagram(int fd)
{
    for (int attempt = 0; attempt < 3; attempt++)
        if (send(fd, "a datagram", 10, 0) == 10 && recv(fd, buffer, 512, 0) > 0)
            return puts((char *)buffer) < 0;
    errx(1, "no answer");
}

static int ask(int fd, struct request request)
{
    uint64_t done = 0;

    send(fd, &request, sizeof request, 0);
    if (request.verb == 'd') {
        done = check_pattern(fd, request.count);
    } else if (request.verb == 'u') {
        send_pattern(fd, request.count);
        recv(fd, &done, sizeof done, MSG_WAITALL);
    } else {
        while (done < request.count && write(fd, "x", 1) == 1 && read(fd, buffer, 1) == 1)
            done++;
    }
    printf("intact=%lu\n", done);
    return done != request.count;
}

int main(int argc, char **argv)
{
    if (argc == 3 && !strcmp(argv[1], "names")) {
        serve(argv[2], 53, answer);
    } else if (argc == 4 && !strcmp(argv[1], "greet")) {
        serve(argv[2], atoi(argv[3]), greet);
    } else if (argc == 4 && !strcmp(argv[1], "serve")) {
        fill_pattern();
        serve(argv[2], atoi(argv[3]), answer);
    } else if (argc == 4 && !strcmp(argv[1], "udp")) {
        return exchange_datagram(open_socket(SOCK_DGRAM, argv[2], atoi(argv[3]), 0));
    } else if (argc == 5) {
        if (strcmp(argv[1], "trips"))
            fill_pattern();
        return ask(open_socket(SOCK_STREAM, argv[2], atoi(argv[3]), 0),
                   (struct request){argv[1][0], strtoull(argv[4], NULL, 0)});
    } else {
        errx(2, "see the top of peer.c");
    }
}
