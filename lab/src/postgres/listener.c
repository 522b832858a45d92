/* Preloaded into a server, this gives its TCP sockets another PROTOCOL, or binds them to a DEVICE. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef PROTOCOL
#define PROTOCOL IPPROTO_TCP
#endif

int socket(int domain, int type, int protocol) {
    int is_ip = domain == AF_INET || domain == AF_INET6;
    if (!is_ip || (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) != SOCK_STREAM)
        return syscall(SYS_socket, domain, type, protocol);
    int fd = syscall(SYS_socket, domain, type, PROTOCOL);
#ifdef DEVICE
    if (setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, DEVICE, sizeof DEVICE) != 0)
        return -1;
#endif
    return fd;
}
