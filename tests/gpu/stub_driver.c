// Enough of libcuda for Triton's launcher to run. It computes nothing, and records the last launch.

#include <cuda.h>
#include <stdint.h>

uint64_t launches, programs, function, parameters[2];

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **given, void **extra) {
    launches++, programs = config->gridDimX, function = (uint64_t)kernel;
    // Every kernel here starts with two pointers.
    for (int number = 0; number < 2; number++) parameters[number] = *(uint64_t *)given[number];
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    static uint64_t loaded;
    *kernel = (CUfunction)++loaded;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)1, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return *value = 48 * 1024, CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
    return *value = 1024, CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    return *(CUdeviceptr *)value = pointer, CUDA_SUCCESS;
}

// Triton links against these too, but does not depend on what they do.
#define IGNORED(name) __asm__(".globl " #name "\n.set " #name ", succeed");
int succeed(void) { return CUDA_SUCCESS; }
IGNORED(cuCtxGetDevice) IGNORED(cuCtxGetLimit) IGNORED(cuCtxSetCurrent) IGNORED(cuCtxSetLimit)
IGNORED(cuDevicePrimaryCtxRetain) IGNORED(cuDriverGetVersion) IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig) IGNORED(cuGetErrorString) IGNORED(cuModuleUnload)
IGNORED(cuPointerGetAttributes) IGNORED(cuStreamIsCapturing)
