// Comes before a source in which host_knobs.py has replaced some knobs. Neither device code nor a constant expression
// can read a volatile variable, so a kernel that compiles with these does not depend on their values.
#define CUCO_HOST_KNOB(name, number) __attribute__((section(".cuco_knob_" #number))) const volatile int name = 0
#line 1 "kernel.cu"
