// fake_job as Python would run it: CUDA is set up first, and only then is the library loaded that calls NCCL.
#include <cuda.h>
#include <dlfcn.h>

int main(int argc, char** argv) {
  // It is found by this program's own search path, which only a dlopen that is called from here goes by.
  void* job = cuInit(0) == CUDA_SUCCESS ? dlopen("libjob.so", RTLD_NOW | RTLD_LOCAL) : nullptr;
  // A lookup that depends on its caller must still work: the next definition after this program is the driver's.
  if (job == nullptr || dlsym(RTLD_NEXT, "cuInit") != dlsym(job, "cuInit")) return 1;
  return reinterpret_cast<int (*)(int, char**)>(dlsym(job, "main"))(argc, argv);
}
