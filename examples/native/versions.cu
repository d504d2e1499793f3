// Prints the versions of the libraries that it runs with. It needs no GPU.
#include <cstdio>
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <cudnn.h>

__global__ void twice(float *values) { values[threadIdx.x] *= 2; }

int main() {
    int cudart = 0, major = 0, minor = 0, patch = 0;
    cudaRuntimeGetVersion(&cudart);
    cublasGetProperty(MAJOR_VERSION, &major);
    cublasGetProperty(MINOR_VERSION, &minor);
    cublasGetProperty(PATCH_LEVEL, &patch);
    std::printf("cudart %d, cuBLAS %d.%d.%d, cuDNN %zu\n", cudart, major, minor, patch, cudnnGetVersion());
    return 0;
}
