/* Stands in for the driver, and for the calls of NVIDIA's libraries that need a GPU; it computes on the CPU.
   It is compiled against NVIDIA's headers, and reads descriptors through the real cuDNN and cuSPARSE.

   DOUBLE_FAIL=function:status makes a call fail, on every GPU or on DOUBLE_ONLY=ordinal. With the status 0 it
   hangs. If DOUBLE_LOST names a file, that failure creates it, and no GPU gives memory while it exists.
   DOUBLE_WRONG=ordinal spoils that GPU's results. NCCL fails from DOUBLE_RANKS GPUs on, for DOUBLE_REASON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if !defined(WITH_LIBRARIES) && !defined(WITH_MATH)
#include <cuda.h>

static int current = -1;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static CUresult outcome(const char *function) {
    const char *fail = getenv("DOUBLE_FAIL"), *lost = getenv("DOUBLE_LOST");
    if (lost && !access(lost, F_OK) && strstr(function, "cuMemAlloc")) return CUDA_ERROR_LAUNCH_FAILED;
    if (!fail || strncmp(fail, function, strlen(function)) || setting("DOUBLE_ONLY", current) != current) return 0;
    if (!atoi(strchr(fail, ':') + 1)) pause();
    if (lost) fclose(fopen(lost, "w"));
    return atoi(strchr(fail, ':') + 1);
}
#define DONE return outcome(__func__)

CUresult cuInit(unsigned flags) { DONE; }
CUresult cuDriverGetVersion(int *version) { *version = setting("DOUBLE_CUDA", 12020); DONE; }
CUresult cuDeviceGetCount(int *count) { *count = setting("DOUBLE_GPUS", 1); DONE; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; DONE; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "Double %d", device); DONE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    int sm = setting("DOUBLE_SM", 86);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = sm / 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = sm % 10;
    DONE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(0x700000000000 + device);
    DONE;
}
CUresult cuCtxSetCurrent(CUcontext context) { current = (size_t)context - 0x700000000000; DONE; }
CUresult cuCtxSynchronize(void) { DONE; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    if (current < 0 || !size) return CUDA_ERROR_INVALID_VALUE;
    *address = (CUdeviceptr)malloc(size);
    DONE;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { memcpy((void *)to, from, size); DONE; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    memcpy(to, (void *)from, size);
    if (current == setting("DOUBLE_WRONG", -1)) ((float *)to)[size / sizeof(float) - 1] += 1;
    DONE;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    const char *kind = !memcmp(image, "\177ELF", 4) ? "cubin" : strstr(image, ".entry square_add") ? "ptx" : NULL;
    if (!kind || (getenv("DOUBLE_ACCEPTS") && strcmp(kind, getenv("DOUBLE_ACCEPTS")))) return CUDA_ERROR_INVALID_IMAGE;
    DONE;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (strcmp(name, "square_add")) return CUDA_ERROR_NOT_FOUND;
    DONE;
}
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
    float *x = *(float **)parameters[0], *y = *(float **)parameters[1];
    for (unsigned repeat = 0; repeat < gx * gy * gz * by * bz; repeat++)
        for (unsigned thread = 0; thread < bx; thread++) y[thread] += x[thread] * x[thread];
    DONE;
}

#elif defined(WITH_LIBRARIES)
#include <cublas_v2.h>
#include <cudnn.h>

cublasStatus_t cublasCreate(cublasHandle_t *handle) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k,
                           const float *alpha, const float *a, int lda, const float *b, int ldb,
                           const float *beta, float *c, int ldc) {
    if (ta != CUBLAS_OP_N || tb != CUBLAS_OP_N || lda < m || ldb < k || ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
    for (int j = 0; j < n; j++)
        for (int i = 0; i < m; i++) {
            float sum = 0;
            for (int p = 0; p < k; p++) sum += a[i + p * lda] * b[p + j * ldb];
            c[i + j * ldc] = *alpha * sum + *beta * c[i + j * ldc];
        }
    return CUBLAS_STATUS_SUCCESS;
}

static float *widened(const unsigned short *values, cudaDataType type, int count) {
    unsigned *bits = malloc(4 * count);
    for (int i = 0; i < count; i++) {
        unsigned half = values[i], exponent = (half >> 10 & 31) + 112;
        bits[i] = type == CUDA_R_16BF ? half << 16 : half >> 15 << 31 | exponent << 23 | (half & 1023) << 13;
    }
    return (float *)bits;
}
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k,
                            const void *alpha, const void *a, cudaDataType at, int lda, const void *b, cudaDataType bt,
                            int ldb, const void *beta, void *c, cudaDataType ct, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
    if (at != bt || (at != CUDA_R_16F && at != CUDA_R_16BF) || ct != CUDA_R_32F || compute != CUBLAS_COMPUTE_32F)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    return cublasSgemm(handle, ta, tb, m, n, k, alpha, widened(a, at, lda * k), lda, widened(b, bt, ldb * n), ldb, beta, c, ldc);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(
    cudnnHandle_t handle, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w, cudnnConvolutionDescriptor_t operation,
    cudnnTensorDescriptor_t y, cudnnConvolutionFwdAlgo_t algorithm, size_t *size) {
    *size = 0;
    return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnConvolutionForward(
    cudnnHandle_t handle, const void *alpha, cudnnTensorDescriptor_t xd, const void *x, cudnnFilterDescriptor_t wd,
    const void *w, cudnnConvolutionDescriptor_t operation, cudnnConvolutionFwdAlgo_t algorithm, void *workspace,
    size_t size, const void *beta, cudnnTensorDescriptor_t yd, void *y) {
    cudnnDataType_t type;
    cudnnTensorFormat_t format;
    cudnnConvolutionMode_t mode;
    int X[8], Y[8], K, C, R, S, O[6];
    if (cudnnGetTensor4dDescriptor(xd, &type, X, X + 1, X + 2, X + 3, X + 4, X + 5, X + 6, X + 7) ||
        cudnnGetTensor4dDescriptor(yd, &type, Y, Y + 1, Y + 2, Y + 3, Y + 4, Y + 5, Y + 6, Y + 7) ||
        cudnnGetFilter4dDescriptor(wd, &type, &format, &K, &C, &R, &S) || format != CUDNN_TENSOR_NCHW ||
        cudnnGetConvolution2dDescriptor(operation, O, O + 1, O + 2, O + 3, O + 4, O + 5, &mode, &type) ||
        mode != CUDNN_CROSS_CORRELATION || type != CUDNN_DATA_FLOAT)
        return CUDNN_STATUS_BAD_PARAM;
    for (int k = 0; k < K; k++)
        for (int i = 0; i < Y[2] * Y[3]; i++) {
            int row = i / Y[3], column = i % Y[3];
            float sum = 0, *out = (float *)y + k * Y[5] + row * Y[6] + column * Y[7];
            for (int t = 0; t < C * R * S; t++)
                sum += ((float *)w)[k * C * R * S + t] *
                       ((float *)x)[t / (R * S) * X[5] + (row + t / S % R) * X[6] + (column + t % S) * X[7]];
            *out = *(float *)alpha * sum + *(float *)beta * *out;
        }
    return CUDNN_STATUS_SUCCESS;
}

#else
#include <cufft.h>
#include <curand.h>
#include <cusolverDn.h>
#include <cusparse.h>
#include <math.h>
#include <nccl.h>

cufftResult cufftPlan1d(cufftHandle *plan, int n, cufftType type, int batch) {
    *plan = n;
    return type == CUFFT_C2C && batch == 1 ? CUFFT_SUCCESS : CUFFT_INVALID_VALUE;
}
cufftResult cufftExecC2C(cufftHandle n, cufftComplex *in, cufftComplex *out, int direction) {
    for (int k = 0; k < n; k++) {
        out[k].x = out[k].y = 0;
        for (int t = 0; t < n; t++) {
            double angle = direction * 2 * M_PI * k * t / n;
            out[k].x += in[t].x * cos(angle) - in[t].y * sin(angle);
            out[k].y += in[t].x * sin(angle) + in[t].y * cos(angle);
        }
    }
    return CUFFT_SUCCESS;
}

curandStatus_t curandCreateGenerator(curandGenerator_t *generator, curandRngType_t type) {
    return curandCreateGeneratorHost(generator, type);
}

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *handle) { return CUSOLVER_STATUS_SUCCESS; }
cusolverStatus_t cusolverDnSpotrf_bufferSize(cusolverDnHandle_t handle, cublasFillMode_t side, int n, float *a, int lda, int *size) {
    *size = n;
    return CUSOLVER_STATUS_SUCCESS;
}
cusolverStatus_t cusolverDnSpotrf(cusolverDnHandle_t handle, cublasFillMode_t side, int n, float *a, int lda, float *work,
                                  int size, int *info) {
    if (side != CUBLAS_FILL_MODE_LOWER || size < n) return CUSOLVER_STATUS_INVALID_VALUE;
    for (int j = 0; j < n; j++)
        for (int i = j; i < n; i++) {
            float rest = a[i + j * lda];
            for (int p = 0; p < j; p++) rest -= a[i + p * lda] * a[j + p * lda];
            a[i + j * lda] = i == j ? sqrtf(rest) : rest / a[j + j * lda];
        }
    return *info = 0;
}

cusparseStatus_t cusparseCreate(cusparseHandle_t *handle) { return CUSPARSE_STATUS_SUCCESS; }
cusparseStatus_t cusparseSpMV_bufferSize(cusparseHandle_t handle, cusparseOperation_t operation, const void *alpha,
                                         cusparseConstSpMatDescr_t a, cusparseConstDnVecDescr_t x, const void *beta,
                                         cusparseDnVecDescr_t y, cudaDataType type, cusparseSpMVAlg_t algorithm, size_t *size) {
    return *size = 0;
}
cusparseStatus_t cusparseSpMV(cusparseHandle_t handle, cusparseOperation_t operation, const void *alpha,
                              cusparseConstSpMatDescr_t a, cusparseConstDnVecDescr_t x, const void *beta,
                              cusparseDnVecDescr_t y, cudaDataType type, cusparseSpMVAlg_t algorithm, void *buffer) {
    int64_t rows, width, count;
    int *offsets, *columns;
    float *values, *in, *out;
    cusparseIndexType_t offset_type, column_type;
    cusparseIndexBase_t base;
    if (cusparseCsrGet((void *)a, &rows, &width, &count, (void **)&offsets, (void **)&columns, (void **)&values,
                       &offset_type, &column_type, &base, &type) ||
        cusparseDnVecGetValues((void *)x, (void **)&in) || cusparseDnVecGetValues(y, (void **)&out) ||
        offsets[rows] != count || operation || base || type != CUDA_R_32F ||
        offset_type != CUSPARSE_INDEX_32I || column_type != CUSPARSE_INDEX_32I)
        return CUSPARSE_STATUS_INVALID_VALUE;
    for (int row = 0; row < rows; row++) {
        out[row] *= *(float *)beta;
        for (int at = offsets[row]; at < offsets[row + 1]; at++) out[row] += *(float *)alpha * values[at] * in[columns[at]];
    }
    return CUSPARSE_STATUS_SUCCESS;
}

static struct rank { const float *given; float *result; size_t count; } ranks[8];
static int rank_count, grouping;
ncclResult_t ncclCommInitAll(ncclComm_t *communicators, int count, const int *devices) {
    if (getenv("DOUBLE_RANKS") && count >= atoi(getenv("DOUBLE_RANKS"))) {
        if (getenv("NCCL_DEBUG")) printf("\nnvls.cc:157 NCCL WARN %s\n", getenv("DOUBLE_REASON"));
        return ncclUnhandledCudaError;
    }
    for (rank_count = 0; rank_count < count; rank_count++) communicators[rank_count] = (ncclComm_t)&ranks[rank_count];
    return ncclSuccess;
}
ncclResult_t ncclGroupStart(void) { return !(grouping = 1); }
ncclResult_t ncclAllReduce(const void *given, void *result, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
    *(struct rank *)communicator = (struct rank){given, result, count};
    return grouping && type == ncclFloat && operation == ncclSum ? ncclSuccess : ncclInvalidUsage;
}
ncclResult_t ncclGroupEnd(void) {
    for (int to = 0; to < rank_count; to++)
        for (size_t i = 0; i < ranks[to].count; i++) {
            ranks[to].result[i] = 0;
            for (int from = 0; from < rank_count; from++) ranks[to].result[i] += ranks[from].given[i];
        }
    return ncclSuccess;
}
#endif
