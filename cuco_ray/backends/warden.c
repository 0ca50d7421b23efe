// The parent of every native child: it confines the child, holds it to its limits, and ends all that it started.
// process.py writes the options and sandbox.py the rules. Standard input is a pipe from the launcher: a byte on it
// asks for the end, and its closing means that the launcher was killed.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { POLL_MS = 100, MAX_STOP_MS = 60000, LANDLOCK_RESTRICT_SELF = 446, MAX_PATHS = 512 };

static int report = -1, ruleset = -1, filter = -1, namespaces, path_count, grace_ms, first;
static double max_memory, max_tasks, max_output, max_cpu, max_idle, max_file;
static const char *scratch, *paths[MAX_PATHS];

static void must(int worked, const char* what) {
  if (worked) return;
  dprintf(report, "launch %s: %s\n", what, strerror(errno));
  _exit(125);
}

static ssize_t read_file(const char* path, char* text, size_t size) {
  const int file = open(path, O_RDONLY);
  const ssize_t length = file < 0 ? -1 : read(file, text, size - 1);
  text[length < 0 ? 0 : length] = 0;
  close(file);
  return length;
}

static void map_self(const char* path, int id) {
  const int file = open(path, O_WRONLY);
  must(dprintf(file, "%d %d 1\n", id, id) > 0, path);
  close(file);
}

static void enter_namespaces(void) {
  const int user = geteuid(), group = getegid();
  must(!unshare(CLONE_NEWUSER | (namespaces & ~CLONE_NEWNS)), "unshare");
  const int groups = open("/proc/self/setgroups", O_WRONLY);
  dprintf(groups, "deny");
  close(groups);
  map_self("/proc/self/uid_map", user);
  map_self("/proc/self/gid_map", group);
  if (namespaces & CLONE_NEWNET) {
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_RUNNING};
    const int handle = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    must(!ioctl(handle, SIOCSIFFLAGS, &loopback), "loopback");
  }
  // A namespace's first process ignores signals, so it must not be the child. Its end is the end of all the others.
  if (namespaces & CLONE_NEWPID && (first = fork()) == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGCHLD, SIG_IGN);
    for (int file = 0; file < 1024; ++file) close(file);
    for (;;) pause();
  }
}

// A mount's flags may not be dropped, so they are repeated.
static int make_read_only(const char* path) {
  struct statvfs facts;
  const int kept = ST_NOSUID | ST_NODEV | ST_NOEXEC;
  return !statvfs(path, &facts) && !mount(0, path, 0, MS_REMOUNT | MS_BIND | MS_RDONLY | (facts.f_flag & kept), 0);
}

// Where there is no Landlock: a root folder in which only the given paths exist. It is built in the scratch folder.
static void hide_other_paths(void) {
  const int here = open(".", O_PATH | O_CLOEXEC);
  must(!mount("root", scratch, "tmpfs", 0, 0) && !chdir(scratch), "new root");
  for (int i = 0; i < path_count; ++i) {
    char *inside = strdup(paths[i] + 2), own[64];  // after "r/" or "w/"
    const int is_scratch = !strcmp(paths[i] + 1, scratch);
    snprintf(own, sizeof own, "/proc/self/fd/%d", here);
    const char* source = is_scratch ? own : paths[i] + 1;
    struct stat facts;
    if (stat(source, &facts)) continue;
    for (char* slash = inside; (slash = strchr(slash, '/')); *slash++ = '/') *slash = 0, mkdir(inside, 0700);
    S_ISDIR(facts.st_mode) ? mkdir(inside, 0700) : mknod(inside, S_IFREG | 0600, 0);
    must(!mount(source, inside, 0, is_scratch ? MS_BIND : MS_BIND | MS_REC, 0), source);
    must(*paths[i] == 'w' || make_read_only(inside), source);
  }
  must(!syscall(SYS_pivot_root, ".", ".") && !umount2(".", MNT_DETACH) && !chdir(scratch), "pivot_root");
}

static void lower_limit(int resource, rlim_t most) {
  struct rlimit limit;
  getrlimit(resource, &limit);
  limit.rlim_max = limit.rlim_cur = limit.rlim_cur < most ? limit.rlim_cur : most;
  setrlimit(resource, &limit);
}

static void confine(void) {
  // The warden keeps its own mounts, for it needs /proc.
  if (namespaces & CLONE_NEWNS) must(!unshare(CLONE_NEWNS) && !mount(0, "/", 0, MS_REC | MS_PRIVATE, 0), "private mounts");
  const char* settings[] = {"/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/driver", 0};
  for (const char** path = settings; namespaces & CLONE_NEWNS && *path; ++path)
    if (!mount(*path, *path, 0, MS_BIND | MS_REC, 0)) must(make_read_only(*path), *path);
  if (namespaces & CLONE_NEWIPC) mount(scratch, "/dev/shm", 0, MS_BIND, 0);
  if (path_count) hide_other_paths();
  lower_limit(RLIMIT_CORE, 0);
  lower_limit(RLIMIT_FSIZE, max_file);
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct kept[2];
  must(!syscall(SYS_capget, &header, kept), "capget");
  const unsigned pinning = kept[0].permitted & 1u << CAP_IPC_LOCK;  // RDMA needs it in containers
  memset(kept, 0, sizeof kept);
  kept[0].permitted = kept[0].effective = pinning;
  must(!syscall(SYS_capset, &header, kept) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "dropping rights");
  must(ruleset < 0 || !syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0), "Landlock");
  if (filter >= 0) {
    static struct sock_filter code[BPF_MAXINSNS];
    struct sock_fprog program = {pread(filter, code, sizeof code, 0) / sizeof *code, code};
    must(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
  }
}

typedef struct {
  double memory, tasks, cpu;
  int awake;
} Use;

// Adds up a process and its descendants, and sends each of them `signal`, if any.
static void visit(int pid, Use* use, int signal) {
  char path[320], text[4096], state;
  snprintf(path, sizeof path, "/proc/%d/task", pid);
  DIR* tasks = opendir(path);
  for (struct dirent* task; tasks && (task = readdir(tasks));) {
    snprintf(path, sizeof path, "/proc/%d/task/%s/stat", pid, task->d_name);
    if (*task->d_name == '.' || read_file(path, text, sizeof text) <= 0) continue;
    double user, system, childrens_user, childrens_system, pages;
    sscanf(strrchr(text, ')'), ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lf %lf %lf %lf %*s %*s %*s %*s %*s %*s %lf",
           &state, &user, &system, &childrens_user, &childrens_system, &pages);
    if (pid != getpid()) {
      const int is_main = atoi(task->d_name) == pid;
      use->tasks += 1;
      use->awake |= state != 'S' && state != 'Z';
      use->cpu += (user + system + is_main * (childrens_user + childrens_system)) / sysconf(_SC_CLK_TCK);
      use->memory += is_main * pages * getpagesize();
    }
    snprintf(path, sizeof path, "/proc/%d/task/%s/children", pid, task->d_name);
    read_file(path, text, sizeof text);
    char* rest = text;
    for (int child; (child = strtol(rest, &rest, 10));) visit(child, use, signal);
  }
  if (tasks) closedir(tasks);
  if (signal && pid != getpid()) kill(pid, signal);
}

// The limit that the child has passed. Neither time counts while it waits for a core, so load is never its fault.
static const char* breach(void) {
  static double last_cpu, idle;
  struct stat output;
  Use use = {0};
  visit(getpid(), &use, 0);
  idle = use.awake || !use.tasks || use.cpu != last_cpu ? 0 : idle + POLL_MS / 1e3;
  last_cpu = use.cpu;
  if (max_memory && use.memory > max_memory) return "memory";
  if (max_tasks && use.tasks > max_tasks) return "tasks";
  if (max_cpu && use.cpu > max_cpu) return "cpu";
  if (max_idle && idle > max_idle) return "idle";
  return max_output && !fstat(1, &output) && output.st_size > max_output ? "output" : 0;
}

static void read_options(int count, char** words) {
  for (int option; (option = getopt(count, words, "+r:l:f:n:s:p:g:M:T:O:C:I:F:")) > 0;) switch (option) {
      case 'r': report = atoi(optarg); break;
      case 'l': ruleset = atoi(optarg); break;
      case 'f': filter = atoi(optarg); break;
      case 'n': namespaces = atoi(optarg); break;
      case 's': scratch = optarg; break;
      case 'p': must(path_count < MAX_PATHS, "too many paths"), paths[path_count++] = optarg; break;
      case 'g': grace_ms = 1000 * atof(optarg); break;
      case 'M': max_memory = atof(optarg); break;
      case 'T': max_tasks = atof(optarg); break;
      case 'O': max_output = atof(optarg); break;
      case 'C': max_cpu = atof(optarg); break;
      case 'I': max_idle = atof(optarg); break;
      case 'F': max_file = atof(optarg); break;
    }
  const int own[] = {report, ruleset, filter};
  for (int i = 0; i < 3; ++i) fcntl(own[i], F_SETFD, FD_CLOEXEC);
}

int main(int count, char** words) {
  read_options(count, words);
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // a process that leaves its parent stays ours
  sigset_t caught, before;
  sigemptyset(&caught);
  sigaddset(&caught, SIGCHLD);
  sigprocmask(SIG_BLOCK, &caught, &before);
  if (namespaces) enter_namespaces();

  const int child = fork();
  must(child >= 0, "fork");
  if (child == 0) {
    sigprocmask(SIG_SETMASK, &before, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpgid(0, 0);
    close(0);
    open("/dev/null", O_RDONLY);
    if (scratch) confine();
    execv(words[optind], words + optind);
    must(0, words[optind]);
  }
  // The child's pipes must close when it ends.
  for (int file = 3; file < 1024; ++file)
    if (file != report) close(file);

  struct pollfd events[] = {{signalfd(-1, &caught, 0), POLLIN}, {0, POLLIN}};
  struct signalfd_siginfo ignored;
  const char* reason = 0;
  int status = SIGKILL;
  while (!reason && !events[1].revents && waitpid(child, &status, WNOHANG) == 0) {
    if (poll(events, 2, POLL_MS) == 0) reason = scratch ? breach() : 0;
    if (events[0].revents) read(events[0].fd, &ignored, sizeof ignored);
  }
  if (events[1].revents && grace_ms && !kill(child, SIGTERM)) poll(events, 1, grace_ms);
  if (reason) dprintf(report, "%s\n", reason);

  kill(-child, SIGKILL);
  if (first > 0) kill(first, SIGKILL);
  Use use;
  for (int tries = 0, ended; tries < MAX_STOP_MS && (ended = waitpid(-1, 0, WNOHANG)) >= 0; tries += !ended)
    if (!ended) visit(getpid(), &use, SIGKILL), usleep(1000);
  if (scratch && events[1].revents && read(0, &ignored, 1) == 0) execlp("rm", "rm", "-rf", "--", scratch, (char*)0);
  dprintf(report, "status %d\n", status);
}
