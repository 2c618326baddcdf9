/* A CUDA driver with no GPU behind it. Everything succeeds, and each launch is passed to `on_launch`. */

void (*on_launch)(void *config, void *function, void **parameters);
static long handles;

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}

/* Every limit is an H100's shared memory, which is also enough threads and registers. */
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = 227 * 1024; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuModuleLoadData(long *module, void *image) { *module = ++handles; return 0; }
int cuModuleGetFunction(long *function, long module, char *name) { *function = module; return 0; }
int cuPointerGetAttribute(long *pointer, int attribute, long address) { *pointer = address; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }

/* A descriptor is just the address that it describes. */
int cuTensorMapEncodeTiled(long *map, int type, int rank, long address) { *map = address; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuStreamIsCapturing)
