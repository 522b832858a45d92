/* Preloaded into PostgreSQL, which otherwise keeps its IPv6 listener from taking IPv4 clients. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
    static const int off = 0;

    if (level == IPPROTO_IPV6 && name == IPV6_V6ONLY)
        value = &off;
    return syscall(SYS_setsockopt, fd, level, name, value, size);
}
