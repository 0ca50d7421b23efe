// Preloaded into mpirun, which listens on every interface even when told to use only loopback.
#include <cstdio>
#include <dlfcn.h>
#include <netinet/in.h>

// The sandbox has no terminals, and on a pipe a rank's last words would be lost when it aborts.
[[gnu::constructor]] static void flush_each_line() { setvbuf(stdout, nullptr, _IOLBF, 0); }

extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  static const auto real = reinterpret_cast<decltype(&bind)>(dlsym(RTLD_NEXT, "bind"));
  if (length >= sizeof(sockaddr_in) && address->sa_family == AF_INET) {
    auto local = *reinterpret_cast<const sockaddr_in*>(address);
    if (local.sin_addr.s_addr == htonl(INADDR_ANY)) local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return real(socket, reinterpret_cast<sockaddr*>(&local), sizeof local);
  }
  if (length >= sizeof(sockaddr_in6) && address->sa_family == AF_INET6) {
    auto local = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&local.sin6_addr)) local.sin6_addr = in6addr_loopback;
    return real(socket, reinterpret_cast<sockaddr*>(&local), sizeof local);
  }
  return real(socket, address, length);
}
